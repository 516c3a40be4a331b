"""Files that are either whole or absent."""

import errno
import os
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

# Starts the name of each file that holds no result: the lock, and writes in progress.
SCRATCH_PREFIX = ".fastrob-"
# What NumPy and zipfile raise on a file that is cut short or overwritten.
_DAMAGE = (
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    SyntaxError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


class UnsoundError(Exception):
    """A file is absent or damaged. One that is only unreadable may still hold results."""


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    """A failure or a kill leaves what was at `path` before. Text is written as UTF-8."""
    path = Path(path)
    scratch = path.with_name(f"{SCRATCH_PREFIX}{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("xb") as file:
            file.write(data.encode(errors="replace") if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def arrays_in(path: Path) -> Iterator[Any]:
    """The members of a .npz file, each read and checked when it is asked for."""
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            yield file
    except _DAMAGE as error:
        raise UnsoundError(path) from error
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL):  # The second is a seek to before the start.
            raise UnsoundError(path) from error
        raise
