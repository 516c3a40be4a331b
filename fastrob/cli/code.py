"""`file.py:name`, which runs a file of the user's."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

_NAMED = re.compile(r"(?P<file>.+\.py)(:(?P<name>.*))?")


def is_code(given: str) -> bool:
    return _NAMED.fullmatch(given) is not None


def name_in(given: str) -> str:
    return _file_and_name(given)[1]


def named(option: str, given: str) -> Any:
    """What the file calls by that name. A file that several options name is run once."""
    file, name = _file_and_name(given)
    path = _resolved(file)
    if not name:
        raise ValueError(f"{option} {given} names no function; write {file}:function")
    with located(given):
        found = getattr(_module(path, path.read_bytes()), name, None)
    if found is None:
        raise ValueError(f"{file} has no function {name!r}")
    return found


@contextmanager
def located(given: str) -> Iterator[None]:
    """Gives an error the last line of the user's file that it passed."""
    try:
        yield
    except Exception as error:
        file = _file_and_name(given)[0]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [one.lineno for one in frames if one.filename == str(_resolved(file))]
        where = f"{file}, line {lines[-1]}" if lines else file
        raise ValueError(f"{where}: {type(error).__name__}: {error}") from error


def _file_and_name(given: str) -> tuple[str, str]:
    found = _NAMED.fullmatch(given)
    assert found is not None
    return found["file"], found["name"] or ""


def _resolved(file: str) -> Path:
    return Path(file).expanduser().resolve(strict=True)


@cache
def _module(path: Path, contents: bytes) -> ModuleType:
    name = f"fastrob_user_{path.stem}"
    spec = util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script, so that it can import its neighbours.
    spec.loader.exec_module(module)
    return module
