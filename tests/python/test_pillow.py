"""A Pillow image is taken as the sRGB picture that a viewer shows."""

import io
import struct

import numpy as np
import pytest
import rillet
from PIL import ExifTags, Image, ImageCms
from rillet._pillow import srgb_bytes
from support import CHECKPOINTS

RED, BLUE = (255, 0, 0), (0, 0, 255)
PIXELS = np.repeat(np.repeat(np.uint8([[RED, BLUE]]), 16, 0), 16, 1)
PICTURE = Image.fromarray(PIXELS)


def saved(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def reopened(image, **options):
    return Image.open(io.BytesIO(saved(image, **options)))


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (count,) = struct.unpack_from(">I", profile, 128)
    names = {b"rXYZ": b"bXYZ", b"bXYZ": b"rXYZ"}
    swapped = bytearray(profile)
    for start in range(132, 132 + 12 * count, 12):
        swapped[start : start + 4] = names.get(name := profile[start : start + 4], name)
    return bytes(swapped)


@pytest.mark.parametrize(("mode", "rounding"), [("RGB", 0), ("CMYK", 0), ("P", 0), ("HSV", 0), ("RGBX", 0), ("YCbCr", 2)])
def test_colour_modes(mode, rounding):
    assert np.abs(srgb_bytes(PICTURE.convert(mode), "it").astype(int) - PIXELS).max() <= rounding


def test_grey_of_any_depth():
    greys = np.uint8([[0, 100, 255]])
    for values in greys, greys.astype(np.uint16) * 257, greys.astype(np.int32), greys.astype(np.float32):
        assert np.array_equal(srgb_bytes(Image.fromarray(values), "it"), np.dstack([greys] * 3))
    for value in np.int32(256), np.float32(-1), np.float32("nan"):
        with pytest.raises(rillet.InvalidArgumentError, match="from 0 to 255"):
            srgb_bytes(Image.fromarray(np.full((1, 1), value)), "it")


def test_transparency_is_kept():
    palette = PICTURE.convert("P")
    taken = srgb_bytes(reopened(palette, transparency=palette.getpixel((0, 0))), "it")
    assert taken[0, [0, -1]].tolist() == [[*RED, 0], [*BLUE, 255]]


def test_an_exif_turn():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert np.array_equal(srgb_bytes(reopened(PICTURE, exif=exif), "it"), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_icc_profile(mode):
    image = reopened(PICTURE.convert(mode), icc_profile=profile_with_red_and_blue_swapped())
    assert np.array_equal(srgb_bytes(image, "it")[..., :3], PIXELS[..., ::-1])


def test_damaged_images_are_refused():
    for image in Image.open(io.BytesIO(saved(PICTURE)[:60])), reopened(PICTURE, icc_profile=b"no profile"):
        with pytest.raises(rillet.InvalidArgumentError, match="the photo: "):
            srgb_bytes(image, "the photo")


def test_a_model_sees_the_rgb_picture(built_library):
    model = rillet.load(CHECKPOINTS / "longlive2-tiny", device="cpu")
    request = {"prompt": "A fox.", "width": 32, "height": 32, "pixel_frames": 1, "num_frame_per_block": 1}
    rgb, cmyk, other = (next(model.stream(image=image, **request)) for image in (PIXELS, PICTURE.convert("CMYK"), 255 - PIXELS))
    assert np.array_equal(cmyk, rgb) and not np.array_equal(other, rgb)
