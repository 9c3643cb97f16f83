"""Video as a list of frames."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
from PIL import Image

from mmkernels.images.decode import Source, check_size, load_image

MAX_FRAMES = 4096


def check_frames(count: int) -> None:
    if not 1 <= count <= MAX_FRAMES:
        raise ValueError(f"a sample has {count} frames, but must have from 1 to the limit of {MAX_FRAMES:,}")


def load_video(source: str | PathLike[str] | Sequence[Source], frames: int = 30) -> list[Image.Image]:
    """Every frame of a list of images, or up to `frames` evenly spaced ones of a video file."""
    if not isinstance(source, (str, PathLike)):
        check_frames(len(source))
        return [load_image(frame) for frame in source]
    check_frames(frames)
    try:
        import av
    except ImportError as error:
        raise ImportError("reading video files needs PyAV, which the extra mmkernels[video] installs") from error
    try:
        # An open file, not its name, so that FFmpeg never takes the name for a URL.
        with open(source, "rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise ValueError(f"{source} has no video stream")
            stream = container.streams.video[0]
            check_size(f"the video {source}", stream.width, stream.height)
            total = sum(packet.size > 0 for packet in container.demux(stream))  # headers often lack the count
            wanted = set(np.linspace(0, total - 1, min(frames, total)).round().astype(int).tolist())
            container.seek(0)
            decoded = enumerate(container.decode(stream))
            found = [
                frame.to_image().rotate(frame.rotation, expand=True) for index, frame in decoded if index in wanted
            ]
    except av.FFmpegError as error:
        raise ValueError(f"the video {source} cannot be read: {error}") from error
    if not found:
        raise ValueError(f"the video {source} has no frames")
    return found
