"""Video as a list of frames, as a player shows them."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError

from mmkernels.images.decode import (
    File,
    Source,
    check_size,
    is_file,
    load_image,
    name_of,
    open_file,
    open_image,
    reading,
)

MAX_FRAMES = 4096
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the further frames of others are pages or previews
_DEFAULT_DURATION_MS = 100  # of an animation's frame that states none, as in browsers


def check_frames(count: int) -> None:
    if not 1 <= count <= MAX_FRAMES:
        raise ValueError(f"a sample has {count} frames, but must have from 1 to the limit of {MAX_FRAMES:,}")


def load_video(source: File | Image.Image | Sequence[Source], frames: int = 30) -> list[Image.Image]:
    """Every frame of a list of images, or up to `frames` of a video, evenly spaced in time.

    Args:
        source: A video or an animated image, as a path, bytes or an open file; or a list or array of frames.
        frames: How many to take from a file. A frame that is on show for long may be taken more than once.
    """
    if not is_file(source) and not isinstance(source, Image.Image):
        return _listed_frames(source, frames)  # type: ignore[arg-type]
    check_frames(frames)
    name = name_of("video", source)
    with reading(name):
        if isinstance(source, Image.Image):
            return _image_frames(source, frames)
        with open_file(source) as file:  # type: ignore[arg-type]
            image = _as_image(name, file)
            return _video_frames(name, file, frames) if image is None else _image_frames(image, frames)


def _listed_frames(items: Sequence[Source], frames: int) -> list[Image.Image]:
    check_frames(len(items))
    moving = next((item for item in items if (is_file(item) or _is_animated(item)) and not is_still(item)), None)
    if moving is None:
        return [load_image(item) for item in items]
    if len(items) > 1:
        raise ValueError(f"{name_of('frame', moving)} cannot be read as a still image; give each video on its own")
    return load_video(moving, frames)  # type: ignore[arg-type]


def is_still(source: Any) -> bool:
    """Whether this is one picture, and not a video or an animation."""
    if not is_file(source):
        return getattr(source, "ndim", 3) <= 3 and not _is_animated(source)
    name = name_of("image", source)
    with reading(name), open_file(source) as file:
        image = _as_image(name, file)
        return image is not None and not _is_animated(image)


def _as_image(name: str, file: BinaryIO) -> Image.Image | None:
    try:
        image = open_image(name, file)
    except UnidentifiedImageError:
        return None
    return None if image.format == "MPEG" else image  # which Pillow recognizes, but can't decode


def _is_animated(image: Any) -> bool:
    return getattr(image, "format", None) in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def _evenly_spaced(times: Sequence[float], count: int) -> list[int]:
    """The index of the frame on show at each of `count` moments, from the first frame's time to the last one's."""
    if len(times) <= count:
        return list(range(len(times)))
    starts = np.array(times, dtype=float)
    moments = np.linspace(starts[0], starts[-1], count)
    nearest = np.interp(moments, starts, np.arange(len(starts))).round().astype(int)
    is_far_ahead = starts[nearest] - moments > 0.55 * np.median(np.diff(starts))
    return (nearest - is_far_ahead).tolist()


def _image_frames(image: Image.Image, count: int) -> list[Image.Image]:
    if not _is_animated(image):
        return [load_image(image)]
    check_size("the animation", *image.size)
    position, times = image.tell(), [0.0]
    for frame in ImageSequence.Iterator(image):
        frame.load()  # WebP tells a frame's duration only then
        times.append(times[-1] + (frame.info.get("duration") or _DEFAULT_DURATION_MS))
    found = []
    for index in _evenly_spaced(times[:-1], count):
        image.seek(index)
        found.append(load_image(image.copy()))
    image.seek(position)
    return found


def _video_frames(name: str, file: BinaryIO, count: int) -> list[Image.Image]:
    try:
        import av
    except ImportError as error:
        raise ImportError("reading video files needs PyAV, which the extra mmkernels[video] installs") from error

    def opened() -> Any:
        file.seek(0)
        return av.open(file, "r")  # an open file, not its name, so that FFmpeg never takes the name for a URL

    def decode(wanted: list[int]) -> tuple[dict[int, Image.Image], list[float]]:
        with opened() as container:
            stream, found, stamps = container.streams.video[0], {}, []
            for index, frame in enumerate(container.decode(stream)):
                stamps.append(frame.pts)
                if index in wanted:
                    found[index] = _as_played(name, frame, stream.sample_aspect_ratio)
        return found, _in_order(stamps)

    try:
        with opened() as container:
            if not container.streams.video:
                raise ValueError(f"{name} has no video stream")
            stream = container.streams.video[0]
            check_size(name, stream.codec_context.width, stream.codec_context.height)
            # Headers often lack the count. A file that was trimmed without re-encoding keeps frames that are not shown.
            stamps = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        guess = _evenly_spaced(_in_order(stamps), count)
        found, times = decode(guess)
        if (wanted := _evenly_spaced(times, count)) != guess:  # not every packet was one frame
            found, _ = decode(wanted)
    except av.FFmpegError as error:
        raise ValueError(f"{name} cannot be read: {error}") from error
    if not found:
        raise ValueError(f"{name} has no frames")
    return [found[index] for index in wanted]


def _in_order(stamps: list[Any]) -> list[float]:
    """Frames without times of their own are taken to be evenly spaced."""
    return list(range(len(stamps))) if None in stamps or len(set(stamps)) < len(stamps) / 2 + 1 else sorted(stamps)


def _as_played(name: str, frame: Any, pixel_aspect: Any) -> Image.Image:
    """With square pixels, and turned or mirrored as the display matrix says."""
    width = round(frame.width * (pixel_aspect or 1))
    check_size(name, width, frame.height)
    image = frame.to_image().resize((width, frame.height))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(matrix, dtype=np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(x_to_y) > abs(x_to_x):
        image, x_to_x, y_to_y = image.transpose(Image.Transpose.TRANSPOSE), y_to_x, x_to_y
    if x_to_x < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if y_to_y < 0 else image
