"""Images and videos as cameras, editors and data sets write them."""

import base64
import io
import struct
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import mmkernels
from mmkernels.training.assemble import assemble
from tests.images.test_images import write_video
from tests.support.models import picture

RAMP = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)


@pytest.mark.parametrize(
    ("white", "dtype", "highlight"),
    [(1, "f4", 1.02), (1, "f4", 900), (1, "f4", np.inf), (255, "f4", 256.5), (255, "i4", 300), (65535, "f4", 70000)],
)
def test_a_highlight_does_not_darken_the_picture(white, dtype, highlight, tmp_path):
    values = (RAMP * white).astype(dtype)
    values[-1, -1] = highlight
    Image.fromarray(values).save(tmp_path / "scan.tiff")
    assert np.asarray(mmkernels.load_image(tmp_path / "scan.tiff"))[..., 0] == pytest.approx(RAMP * 255, abs=1.01)


def profile_with_red_and_green_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")


def linear_gray_profile():
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x3I48x", 160, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp", 63190, 65536, 54061
    )
    return header + struct.pack(">I4sII", 1, b"kTRC", 144, 14) + struct.pack(">4s4xIH2x", b"curv", 1, 256)


@pytest.mark.parametrize(
    ("image", "profile", "shown"),
    [
        (Image.new("RGB", (2, 2), (200, 40, 90)), profile_with_red_and_green_swapped(), (40, 200, 90)),
        (Image.new("RGB", (2, 2), (204, 51, 0)).convert("P"), profile_with_red_and_green_swapped(), (51, 204, 0)),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 128)), profile_with_red_and_green_swapped(), (127, 255, 127)),
        (Image.new("L", (2, 2), 128), linear_gray_profile(), (188, 188, 188)),
        (Image.new("I;16", (2, 2), 128 * 257), linear_gray_profile(), (188, 188, 188)),
        (Image.new("RGB", (2, 2), (200, 40, 90)), linear_gray_profile(), (200, 40, 90)),
        (Image.new("RGB", (2, 2), (200, 40, 90)), b"damaged", (200, 40, 90)),
    ],
    ids=["rgb", "palette", "alpha", "gray", "16 bits", "misfit", "damaged"],
)
def test_a_color_profile_is_applied_once(image, profile, shown, tmp_path):
    image.save(tmp_path / "photo.png", icc_profile=profile)
    loaded = mmkernels.load_image(tmp_path / "photo.png")
    assert loaded.getpixel((0, 0)) == pytest.approx(shown, abs=1)
    assert mmkernels.load_image(loaded).tobytes() == loaded.tobytes()


def test_images_in_memory():
    image, file = picture(), io.BytesIO()
    image.save(file, "png")
    pixels = np.array(image)
    for source in (
        file.getvalue(),
        file,
        pixels,
        pixels / 255,
        pixels.astype(int),
        torch.tensor(pixels).permute(2, 0, 1),
    ):
        assert mmkernels.load_image(source).tobytes() == image.tobytes()
        assert torch.equal(mmkernels.split_image(source, tile=16)[0], mmkernels.split_image(image, tile=16)[0])
    for source, message in (
        (pixels.transpose(2, 0, 1), "channels come first"),
        (pixels / 128 - 1, "before normalizing"),
        (b"not an image", "no image format"),
        ("http://127.0.0.1/a.png", "is a URL"),
    ):
        with pytest.raises(ValueError, match=message):
            mmkernels.load_image(source)


def test_heic_without_its_decoder_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(ValueError, match=r"phone\.heic is HEIC.*pip install pillow-heif"):
        mmkernels.load_image(tmp_path / "phone.heic")


def test_heic(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 32), (200, 40, 90))).save(tmp_path / "a.heic")
    assert mmkernels.load_image(tmp_path / "a.heic").getpixel((63, 31)) == pytest.approx((200, 40, 90), abs=4)


def write_timed_video(path, times_ms, image=lambda index: Image.new("RGB", (32, 16), (2 * index,) * 3), matrix=None):
    """One key frame, then frames that depend on it. Frames before time 0 get an edit list that hides them."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", options={"qp": "0", "g": "1000", "sc_threshold": "0"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt, context.time_base = 32, 16, "rgb24", Fraction(1, 1000)
        if matrix:
            stream.set_display_matrix(matrix)
        for index, time in enumerate(times_ms):
            frame = av.VideoFrame.from_image(image(index))
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(frames):
    return [round(frame.getpixel((0, 0))[0] / 2) for frame in frames]


def test_a_video_trimmed_without_encoding_it_again(tmp_path):
    video = write_timed_video(tmp_path / "trimmed.mp4", range(-6000, 4000, 100))
    assert numbers(mmkernels.load_video(video, 10)) == [60, 64, 69, 73, 77, 82, 86, 90, 95, 99]
    assert numbers(mmkernels.load_video(video.read_bytes(), 50)) == list(range(60, 100))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_frames_are_evenly_spaced_in_time(suffix, tmp_path):
    video = write_timed_video(tmp_path / f"screen.{suffix}", [*range(0, 270, 3), *range(1000, 10_000, 1000)])
    assert numbers(mmkernels.load_video(video, 10)) == [0, *range(90, 99)]
    assert numbers(mmkernels.load_video(video, 19))[:4] == [0, 89, 90, 90]  # what is on show, never what is to come


@pytest.mark.parametrize(
    ("turn", "shown"),
    [
        ((-1, 0, 0, 1), "FLIP_LEFT_RIGHT"),
        ((1, 0, 0, -1), "FLIP_TOP_BOTTOM"),
        ((-1, 0, 0, -1), "ROTATE_180"),
        ((0, 1, -1, 0), "ROTATE_270"),  # a phone held upright
        ((0, -1, 1, 0), "ROTATE_90"),
        ((0, 1, 1, 0), "TRANSPOSE"),
        ((0, -1, -1, 0), "TRANSVERSE"),
    ],
)
def test_the_display_matrix(turn, shown, tmp_path):
    a, b, c, d = (value << 16 for value in turn)
    video = write_timed_video(
        tmp_path / "a.mp4", [0, 100], lambda _: picture(16, 32), [a, b, 0, c, d, 0, 0, 0, 1 << 30]
    )
    assert np.array_equal(mmkernels.load_video(video)[0], picture(16, 32).transpose(Image.Transpose[shown]))


def write_animation(path, durations):
    first, *rest = [Image.new("RGB", (8, 8), (20 * index,) * 3) for index in range(len(durations))]
    first.save(path, save_all=True, append_images=rest, duration=durations, lossless=True)
    return path


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animations(suffix, tmp_path):
    path = write_animation(tmp_path / f"a.{suffix}", [20] * 5 + [100] * 5)
    for source in (path, [path], Image.open(path)):
        assert numbers(mmkernels.load_video(source)) == list(range(0, 100, 10))
    assert numbers(mmkernels.load_video(path, 6)) == [0, 50, 60, 70, 80, 90]
    with pytest.raises(ValueError, match="give each video on its own"):
        mmkernels.load_video([path, path])


def test_the_reference_processor_takes_every_frame(tmp_path):
    _, processor = assemble("tiny")
    clip, animation = str(write_video(tmp_path / "a.mp4", 7)), write_animation(tmp_path / "a.gif", [100] * 10)
    picture().save(still := tmp_path / "a.png")
    for videos, count, frames in (
        ([clip], 1, 7),
        (clip, 1, 7),
        ([[clip]], 1, 7),
        ([str(animation)], 1, 10),
        ([Image.open(animation)], 1, 10),
        ([clip, animation], 2, 17),
        ([still, still], 1, 2),
        ([np.zeros((3, 8, 8, 3), dtype=np.uint8)], 1, 3),
    ):
        assert len(processor(text="<video>" * count, videos=videos)["pixel_values"]) == frames


def test_the_reference_processor_takes_an_image_as_chat_requests_give_it():
    _, processor = assemble("tiny")
    picture().save(file := io.BytesIO(), "png")
    embedded = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    first, second = (processor(text="<image>", images=[image])["pixel_values"] for image in (embedded, picture()))
    assert torch.equal(first, second)
