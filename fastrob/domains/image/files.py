"""Opens a picture the way a viewer shows it."""

import io
import sys
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow has no colour image of more than 8 bits, so a 16-bit one is a tensor (C, H, W) in [0, 1].
type Picture = Image | Tensor

MOST_PIXELS = 150_000_000
# Resizing the short side multiplies the long one, so a sliver can take more memory than any photo.
MOST_ASPECT = 200
WHITE = 2**16 - 1
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_PLANES = 258, 262, 284
_LUMA = (0.299, 0.587, 0.114)
# Pillow reads only the high byte of 16-bit colour. These layouts make it read the low one instead.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
} | {"LA;16B": "ARGB"}


class ImageError(ValueError):
    """What is wrong with an image, as the rest of a sentence about it."""


def open_image(source: Any, mode: str, white: int = WHITE) -> Picture:
    """An upright picture in mode "L" or "RGB", from a path or a PIL image, which is left as it is."""
    from PIL import Image

    try:
        if isinstance(source, Image.Image):
            _check_size(source)
            return _converted(source, None, mode, white)
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(source) as image,
        ):
            _check_size(image)
            # Further frames of a camera's JPEG (MPO) are previews and depth maps.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise ImageError("has several frames; open it with PIL, seek to one, and pass that")
            # Pillow scrambles a turned TIFF that it maps into memory, which it does only to a named file.
            image.filename = ""
            return _converted(image, _low_bytes(source, image), mode, white)
    except Image.DecompressionBombError as error:
        raise ImageError(f"passes the limit of {MOST_PIXELS:,} pixels; shrink it first") from error
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a broken PNG chunk.
        raise ImageError(f"cannot be read as an image: {error}") from error


def pixels_of(image: "Image") -> Tensor:
    """(C, H, W) in [0, 1], from 8 bits or from floats."""
    values = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return values if values.is_floating_point() else values / 255


def size_of(picture: Picture) -> tuple[int, int]:
    return (picture.shape[1], picture.shape[2]) if isinstance(picture, Tensor) else picture.size[::-1]


def _check_size(image: "Image") -> None:
    seen = f"is {image.width} x {image.height}"
    if image.width * image.height > MOST_PIXELS:
        raise ImageError(f"{seen}, past the limit of {MOST_PIXELS:,} pixels; shrink it first")
    if not 0 < max(image.size) <= MOST_ASPECT * min(image.size):
        raise ImageError(f"{seen}; one side may be at most {MOST_ASPECT} times the other, so crop it first")


def _low_bytes(path: Any, image: Any) -> Any:
    """What Pillow leaves out of a file in 16-bit colour, upright; None for any other file."""
    from PIL import Image, ImageOps

    tags = getattr(image, "tag_v2", {})
    if tags.get(_TIFF_PLANES) == 2 and tags.get(_TIFF_BITS, ())[1:2] == (16,):
        raise ImageError("has 16-bit colours in separate planes, which Pillow misreads; pass a tensor")
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    if not arguments or not all(one and str(one[0]) in _LOW_BYTES for one in arguments):
        return None
    with Image.open(path) as again:
        again.tile = [
            tile._replace(args=(_LOW_BYTES[layout], *others))
            for tile, (layout, *others) in zip(again.tile, arguments, strict=True)
        ]
        low = np.asarray(ImageOps.exif_transpose(again))
    return low[..., :1] if arguments[0][0] == "LA;16B" else low[..., :3]


def _converted(stored: Any, low_bytes: Any, mode: str, white: int) -> Picture:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(stored)
    if low_bytes is not None:
        high = np.asarray(image).astype(np.float32)
        levels, opacity = 256 * high[..., :3] + low_bytes, high[..., 3:] / 255 if image.mode == "RGBA" else 1
    elif image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
        levels, opacity = np.asarray(image).astype(np.float32)[..., None], 1
    else:
        return _in_8_bits(image, mode)
    if levels.max() > white:
        raise ImageError(f"has a level of {levels.max():.0f}, above white={white}")
    if getattr(stored, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == 0:  # Pillow turns only 8-bit negatives round.
        levels = white - levels
    if "transparency" in image.info:  # one level or colour that is clear
        opacity = (levels != image.info["transparency"]).any(2, keepdims=True)
    pixels = torch.from_numpy(levels / white * opacity + (np.float32(1) - opacity)).permute(2, 0, 1)
    if mode == "L" and len(pixels) == 3:
        return torch.tensordot(torch.tensor([_LUMA]), pixels, 1).clamp(max=1)
    return pixels.expand(len(mode), -1, -1).contiguous()


def _in_8_bits(image: Any, mode: str) -> "Image":
    from PIL import Image

    if image.mode in ("I", "F"):
        raise ImageError(
            "holds 32-bit values, with no set level for white; scale it to [0, 1] and pass a tensor"
        )
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":
            image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    converted: Image.Image = image.convert(mode)
    return converted
