"""Pillow's images as the sRGB bytes that the library takes. Pillow is imported only by a caller that has one."""

import io
import sys
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def srgb_bytes(image: "Image", what: str) -> NDArray[np.uint8]:
    """[height, width, 3], or 4 with alpha: the image as a viewer shows it."""
    from PIL import ImageOps

    try:
        upright = _in_8_bits(ImageOps.exif_transpose(image))
        colours = _in_srgb(upright, image.info.get("icc_profile"))
        if upright.has_transparency_data:
            colours.putalpha(upright.convert("RGBA").getchannel("A"))
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{what}: {error}") from None
    return np.asarray(colours)


def _in_8_bits(image: "Image") -> "Image":
    """Pillow's own conversion would clip wider values at 255."""
    from PIL.Image import fromarray

    if image.mode.startswith("I;16"):
        return fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if not 0 <= values.min() <= values.max() <= 255:
            raise ValueError(
                f"an image of mode {image.mode} must hold values from 0 to 255, not {values.min()} to {values.max()}"
            )
    return image


def _in_srgb(image: "Image", icc_profile: bytes | None) -> "Image":
    if not icc_profile:
        return image.convert("RGB")
    from PIL import ImageCms

    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
    mode = {"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip(), "RGB")
    # `convert` leaves a file's profile on its result, whose channels that profile then does not describe.
    if mode != "RGB" and mode != {"LA": "L", "I": "L", "F": "L"}.get(image.mode, image.mode):
        return image.convert("RGB")
    try:
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB").apply(image.convert(mode))
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its ICC profile cannot be applied: {error}") from None
