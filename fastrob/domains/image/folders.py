"""Tells pictures from other files, by their name or else by their first bytes."""

import glob
import warnings
from pathlib import Path

# Pillow knows these formats too, but they hold documents, data or video.
_OTHER_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Pillow cannot open these, and to pass them over would drop photos.
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".jxl"}
# Pillow takes a camera's raw file for a TIFF, and reads its thumbnail.
_RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".pef", ".sr2", ".srw"}


def is_picture(path: Path) -> bool:
    """A file that is named as a picture counts as one even if it is broken, so that reading it says so."""
    from PIL import Image

    suffix, named = path.suffix.lower(), Image.registered_extensions()
    formats = [one for one in Image.OPEN if one not in _OTHER_FORMATS]
    if suffix in _UNREADABLE_SUFFIXES or named.get(suffix) in (*formats, "MPO"):
        return True
    if suffix in _RAW_SUFFIXES or not path.is_file():
        return False
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def pictures_below(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures in a folder and below it, and its other files, sorted by path. None is hidden."""
    # Unlike Path.glob, this follows linked folders.
    below = (folder / name for name in glob.iglob("**/*", root_dir=folder, recursive=True))  # noqa: PTH207
    pictures: list[Path] = []
    others: list[Path] = []
    for path in sorted((one for one in below if not one.is_dir()), key=Path.as_posix):
        (pictures if is_picture(path) else others).append(path)
    return pictures, others
