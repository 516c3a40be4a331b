"""The progress bar of long calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

_QUIET_SECONDS = 2.0
_FORMAT = "{l_bar}{bar}| {n:.0f}/{total} {unit}s, {elapsed} gone, {remaining} left"
_inside_bar = ContextVar("inside_bar", default=False)


@contextmanager
def progress(
    total: int, description: str, unit: str = "row", alone: bool = True
) -> Iterator[Callable[[float], object]]:
    """Yields a function that adds finished work. Only the outermost bar shows, and only once it is slow.

    Unless `alone`, a total of 1 leaves the bar to the work inside, which has more to tell.
    """
    if _inside_bar.get() or (total == 1 and not alone):
        yield lambda count: None
        return
    token = _inside_bar.set(True)
    try:
        with tqdm(
            total=total, desc=description, unit=unit, bar_format=_FORMAT, delay=_QUIET_SECONDS, leave=False
        ) as bar:
            yield lambda count: bar.update(min(count, total - bar.n))
    finally:
        _inside_bar.reset(token)
