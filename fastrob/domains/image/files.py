"""Opens a picture the way a viewer shows it."""

import io
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 150_000_000
# Resizing the short side multiplies the long one, so a sliver can take more memory than any photo.
MOST_ASPECT = 200


class ImageError(ValueError):
    """What is wrong with an image, as the rest of a sentence about it."""


def open_image(source: Any, *, grey: bool) -> "Image":
    """An upright 8-bit image from a path or a PIL image, which is left as it is."""
    from PIL import Image, ImageOps

    try:
        if isinstance(source, Image.Image):
            _check_size(source)
            return _in_8_bits(ImageOps.exif_transpose(source), grey, source.format)
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(source) as image,
        ):
            _check_size(image)
            # Further frames of a camera's JPEG (MPO) are previews and depth maps.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise ImageError("has several frames; open it with PIL, seek to one, and pass that")
            return _in_8_bits(ImageOps.exif_transpose(image), grey, image.format)
    except Image.DecompressionBombError as error:
        raise ImageError(f"passes the limit of {MOST_PIXELS:,} pixels; shrink it first") from error
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a broken PNG chunk.
        raise ImageError(f"cannot be read as an image: {error}") from error


def _check_size(image: "Image") -> None:
    seen = f"is {image.width} x {image.height}"
    if image.width * image.height > MOST_PIXELS:
        raise ImageError(f"{seen}, past the limit of {MOST_PIXELS:,} pixels; shrink it first")
    if not 0 < max(image.size) <= MOST_ASPECT * min(image.size):
        raise ImageError(f"{seen}; one side may be at most {MOST_ASPECT} times the other, so crop it first")


def _in_8_bits(image: Any, grey: bool, file_format: str | None) -> "Image":
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode, file_format) == ("I", "PPM"):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        levels = np.asarray(image).astype(np.uint32)
        clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, (levels + 128) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ImageError(
            "holds 32-bit values, with no set level for white; scale it to [0, 1] and pass a tensor"
        )
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":
            image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    converted: Image.Image = image.convert("L" if grey else "RGB")
    return converted
