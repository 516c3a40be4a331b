"""A folder with a result for each input: an array, a table and pictures, made a part at a time."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from torch import Tensor

from fastrob.cli.job import Loaded
from fastrob.explainers import Explanation
from fastrob.study.files import SCRATCH_PREFIX
from fastrob.study.ranks import world
from fastrob.study.runner import Part, Runner
from fastrob.study.tables import csv_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]

PICTURES = "pictures"
_PRINTED_INPUTS, _PRINTED_CHARACTERS = 20, 60
_PICTURE_DPI = 150


class Drawable(Protocol):
    @property
    def inches(self) -> tuple[float, float]: ...

    def draw(self, axes: "Axes", row: int) -> None: ...


@dataclass(frozen=True)
class Results:
    """The first three fields are the options of the same names."""

    out: Path
    pictures: int
    overwrite: bool
    files: Sequence[str]  # in the order in which they appear: the table first, and the array last
    picture_stem: str

    def check(self, data: str) -> None:
        """Refuses to replace earlier results without --overwrite, and ever to write over or into the data."""
        self._earlier()
        path = Path(data).resolve()
        if self.pictures and path in (self.out / PICTURES / "_").resolve().parents:
            raise ValueError(
                f"pictures in {self.out} would become part of --data; choose an --out outside it"
            )
        if path in [(self.out / name).resolve() for name in self.files]:
            raise ValueError(f"the results would replace --data {data}; choose another --out")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder that all ranks write to. Results leave it only once they are complete."""
        peers = world()
        self.out.mkdir(parents=True, exist_ok=True)
        made = tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self.out) if peers.rank == 0 else ""
        staging = Path(peers.gather(made)[0])
        try:
            yield staging
        finally:
            if peers.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)

    def save(self, staging: Path, part: Part, array: Tensor, drawable: Drawable) -> None:
        from matplotlib.figure import Figure

        np.save(staging / f"{part.index}.npy", array.cpu().numpy())
        for row, place in enumerate(part.rows):
            if place < self.pictures:
                figure = Figure(figsize=drawable.inches, layout="constrained")
                drawable.draw(figure.add_subplot(), row)
                figure.savefig(staging / f"{self.picture_stem}-{place:04}.png", dpi=_PICTURE_DPI)

    def publish(self, staging: Path, parts: int, table: list[Row]) -> None:
        from pandas import DataFrame

        _join_arrays(parts, len(table), staging / self.files[-1])
        # With a byte-order mark, Excel reads it as UTF-8.
        text = csv_text(DataFrame(table))
        (staging / self.files[0]).write_text(text, "utf-8-sig", errors="replace", newline="")
        if self.pictures:
            (self.out / PICTURES).mkdir(exist_ok=True)
        for path in self._earlier():
            path.unlink()
        for picture in list(staging.glob("*.png")):
            shutil.move(picture, self.out / PICTURES / picture.name)
        for name in self.files:
            (staging / name).replace(self.out / name)

    def announce(self, table: list[Row], summaries: Sequence[Sequence[Any]]) -> None:
        """Prints the first inputs, each with the items of its summary, and then what was written."""
        for row, summary in zip(table[:_PRINTED_INPUTS], summaries, strict=False):
            name = f"input {row['input']}" if isinstance(row["input"], int) else _short(row["input"])
            print(f"{name}\n  {_short(row['prediction'])}: {' | '.join(map(_short, summary))}")
        if len(table) > _PRINTED_INPUTS:
            print(f"... and {len(table) - _PRINTED_INPUTS:,} more")
        drawn = min(self.pictures, len(table))
        pictures = f" and {drawn} picture{'s' * (drawn > 1)}" if drawn else ""
        print(f"\nWrote {self.files[-1]}, {self.files[0]}{pictures} to {self.out}")

    def _earlier(self) -> list[Path]:
        found = [path for name in self.files if (path := self.out / name).exists()]
        is_picture = re.compile(rf"{self.picture_stem}-\d+\.png").fullmatch
        found += [path for path in (self.out / PICTURES).glob("*") if is_picture(path.name)]
        if found and not self.overwrite:
            raise FileExistsError(f"{found[0]} exists; choose another --out, or pass --overwrite")
        return found


def checked_runner(loaded: Loaded) -> Runner:
    names = None if isinstance(loaded.names, range) else list(map(_short, loaded.names))
    runner = Runner.over(loaded.classifier, loaded.x, loaded.question, world(), names=names)
    runner.check()
    return runner


def first_cells(explanation: Explanation, part: Part, loaded: Loaded) -> list[Row]:
    """How each of the part's rows of the table begins."""
    return [
        {"number": place, "input": loaded.names[place], "prediction": explanation.prediction(row)}
        for row, place in enumerate(part.rows)
    ]


def written(explanation: Explanation, features: Sequence[Any]) -> list[str]:
    """Names as they are, and flat indices as places in the shape of the features."""
    if explanation.batch.feature_names is None and explanation.scores.ndim > 2:
        shape = explanation.scores.shape[1:]
        features = [tuple(map(int, np.unravel_index(one, shape))) for one in features]
    return list(map(str, features))


def _join_arrays(parts: int, inputs: int, path: Path) -> None:
    """Texts differ in their number of words, so rows are padded with zeros to the longest."""
    files = [path.with_name(f"{index}.npy") for index in range(parts)]
    shapes, dtypes = zip(
        *((one.shape[1:], one.dtype) for one in (np.load(file, "r") for file in files)), strict=True
    )
    if len(set(shapes)) > 1 and max(map(len, shapes)) > 1:
        raise ValueError("the inputs differ in size; give the classifier a resize and a crop")
    shape = max(shapes)
    header = {"descr": dtypes[0].str, "fortran_order": False, "shape": (inputs, *shape)}
    with path.open("wb") as joined:
        np.lib.format.write_array_header_1_0(joined, header)
        for array in map(np.load, files):
            padded = np.zeros((len(array), *shape), dtypes[0])
            padded[:, : array.shape[1]] = array
            joined.write(padded.data)


def _short(name: Any) -> str:
    text = "".join(one if one.isprintable() else " " for one in str(name))
    return text if len(text) <= _PRINTED_CHARACTERS else f"{text[: _PRINTED_CHARACTERS - 3]}..."
