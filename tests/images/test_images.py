import numpy as np
import pytest
import torch
from PIL import Image

import mmkernels
from tests.support.models import picture


def write_video(path, count, size=(32, 24)):
    """Frame i is the gray level 8 i."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10)
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", size, (8 * index,) * 3))))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((335, 336), (1, 1)),
        ((337, 336), (2, 1)),
        ((672, 673), (2, 3)),
        ((1008, 1344), (3, 4)),
        ((3000, 4000), (3, 4)),
        ((2000, 2000), (3, 3)),
        ((100, 9000), (1, 12)),
        ((1, 1), (1, 1)),
        ((1, 499), (1, 2)),
        ((3, 22), (1, 1)),
    ],
)
def test_grids(size, grid):
    views, found = mmkernels.split_image(torch.full((3, *size), 200, dtype=torch.uint8))
    assert (found, views.shape, views.dtype) == (grid, (1 + grid[0] * grid[1], 3, 336, 336), torch.uint8)
    assert (views[0] == 200).all()
    assert (views[1:, :, 0, 0] == 200).all()  # no tile is only padding


@pytest.mark.parametrize(("size", "fitted"), [((50, 70), (50, 70)), ((200, 300), (64, 96))])
def test_views_equal_a_pil_pipeline(size, fitted, device):
    image = picture(10, 14).resize(size[::-1], Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", (96, 64))
    canvas.paste(image.resize(fitted[::-1], Image.Resampling.BICUBIC))
    tiles = [canvas.crop((x, y, x + 32, y + 32)) for y in (0, 32) for x in (0, 32, 64)]
    expected = torch.tensor(np.stack([image.resize((32, 32), Image.Resampling.BICUBIC), *tiles])).permute(0, 3, 1, 2)
    views, _ = mmkernels.split_image(torch.tensor(np.array(image)).permute(2, 0, 1).to(device), tile=32, max_tiles=6)
    assert views.device.type == device
    assert (views.cpu().int() - expected).abs().max() <= 2


def test_a_sideways_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (672, 336)).save(tmp_path / "photo.jpg", exif=exif)
    for source in (tmp_path / "photo.jpg", Image.open(tmp_path / "photo.jpg")):
        assert mmkernels.split_image(source)[1] == (2, 1)


def transparent_palette():
    image = Image.new("P", (4, 4), 0)
    image.putpalette([255, 0, 0])
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "suffix", "shown"),
    [
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "png", (255, 127, 127)),
        (transparent_palette(), "png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "png", (255, 255, 255)),
        (Image.new("L", (4, 4), 90), "png", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "png", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 257 * 90), "png", (90, 90, 90)),
        (Image.new("I", (4, 4), 257 * 90), "tiff", (90, 90, 90)),
        (Image.new("F", (4, 4), 0.4), "tiff", (102, 102, 102)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tiff", (255, 0, 0)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_modes_look_as_in_a_viewer(image, suffix, shown, tmp_path):
    image.save(tmp_path / f"image.{suffix}")
    for source in (image, tmp_path / f"image.{suffix}"):
        assert tuple(mmkernels.split_image(source, tile=4)[0][1, :, 0, 0].tolist()) == shown


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_opens(mode):
    assert mmkernels.load_image(Image.new(mode, (3, 2))).mode == "RGB"


def test_an_rgba_tensor_is_shown_over_white():
    red = torch.tensor([255, 0, 0, 128], dtype=torch.uint8).view(4, 1, 1)
    assert mmkernels.split_image(red, tile=1)[0][0].flatten().tolist() == [255, 127, 127]


def test_bad_files_are_named(tmp_path):
    picture(200, 200).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:3000])
    (tmp_path / "notes.png").write_text("not an image")
    for name in ("cut.jpg", "notes.png", "missing.png"):
        with pytest.raises((ValueError, FileNotFoundError), match=name):
            mmkernels.split_image(tmp_path / name)
    with pytest.raises(ValueError, match="must be uint8"):
        mmkernels.split_image(torch.rand(3, 4, 4))


def test_a_huge_tensor_is_refused():
    with pytest.raises(ValueError, match="200 megapixels"):
        mmkernels.split_image(torch.zeros(1, 1, 1, dtype=torch.uint8).expand(3, 15_000, 15_000))


def test_an_image_just_below_the_limit_opens(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "large.png")
    assert mmkernels.load_image(tmp_path / "large.png").size == (14_000, 14_000)
    assert Image.MAX_IMAGE_PIXELS < 100_000_000


def test_video_files(tmp_path):
    video = write_video(tmp_path / "clip.mp4", 21)
    assert [round(frame.getpixel((0, 0))[0] / 8) for frame in mmkernels.load_video(video, 3)] == [0, 10, 20]
    assert len(mmkernels.load_video(video, 30)) == 21
    (tmp_path / "bad.mp4").write_text("not a video")
    with pytest.raises(ValueError, match=r"bad\.mp4"):
        mmkernels.load_video(tmp_path / "bad.mp4")
    with pytest.raises(ValueError, match="limit of 4,096"):
        mmkernels.load_video(["never opened"] * 4097)
