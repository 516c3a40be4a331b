"""`fastrob explain`: scores, top features and pictures, made a part of the inputs at a time."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastrob.cli.job import Job, Loaded
from fastrob.cli.methods import listed_methods, loaded_methods, options_of
from fastrob.cli.saved import QUESTION_FILE, SCORES_FILE, joined_questions, question_in
from fastrob.explainers import METHODS, Explanation
from fastrob.explainers.explain import check_options
from fastrob.explainers.options import Options
from fastrob.study.entries import contender_of
from fastrob.study.files import SCRATCH_PREFIX
from fastrob.study.ranks import world
from fastrob.study.runner import Part, Runner
from fastrob.study.tables import csv_text

TOP_FILE, PICTURES = "top.csv", "pictures"
_FILES = (TOP_FILE, QUESTION_FILE, SCORES_FILE)  # in the order in which they appear
_PICTURE_NAME = re.compile(r"explained-\d+\.png")
_PRINTED_INPUTS, _PRINTED_CHARACTERS = 20, 60
_PICTURE_DPI = 150


@dataclass(frozen=True)
class Output:
    """The fields are the options of the same names."""

    out: Path
    top: int
    pictures: int
    overwrite: bool

    def earlier_results(self) -> list[Path]:
        """The files that this run would replace, which is refused without --overwrite."""
        found = [path for name in _FILES if (path := self.out / name).exists()]
        found += [path for path in (self.out / PICTURES).glob("*") if _PICTURE_NAME.fullmatch(path.name)]
        if found and not self.overwrite:
            raise FileExistsError(f"{found[0]} exists; choose another --out, or pass --overwrite")
        return found


def explain_inputs(
    job: Job, output: Output, method: str, criterion: str, budget: int | None, given: Sequence[str] = ()
) -> None:
    if len(methods := listed_methods(method)) != 1:
        raise ValueError(f"--method takes one method, not {method!r}; 'fastrob compare' takes several")
    (label,) = methods
    options = options_of(methods, given, budget)[label]
    if methods[label] in METHODS:
        check_options(label, Options(criterion), job.contrast)
    if criterion != "necessity":
        if methods[label] not in METHODS or not METHODS[label].optimises:
            raise ValueError(f"--criterion is what the Greedy family optimises, and {label} does not read it")
        options["criterion"] = criterion
    output.earlier_results()
    data = Path(job.data).resolve()
    if output.pictures and data in (output.out / PICTURES / "_").resolve().parents:
        raise ValueError(f"pictures in {output.out} would become part of --data; choose an --out outside it")
    if data in [(output.out / name).resolve() for name in _FILES]:
        raise ValueError(f"the results would replace --data {job.data}; choose another --out")
    loaded = job.load()
    names = None if isinstance(loaded.names, range) else list(map(_short, loaded.names))
    contender = contender_of(label, loaded_methods(methods)[label], options, None)
    runner = Runner.over(loaded.classifier, loaded.x, loaded.question, world(), names=names)
    runner.check()
    contender = contender.prepared(runner)

    with _staging(output.out) as staging:

        def work(part: Part) -> tuple[list[dict[str, Any]], dict[str, Any]]:
            explanation, _ = contender.explain(part, contender.optimised_for("necessity"))
            return _save_part(explanation, part, loaded, output, staging), question_in(explanation)

        tables, questions = zip(*runner.run(work, "explain").values(), strict=True)
        if runner.peers.rank == 0:
            table = [row for rows in tables for row in rows]
            (staging / QUESTION_FILE).write_text(joined_questions(questions), "utf-8")
            _publish(len(runner.parts), table, output, staging)
            _print(table, output)


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A folder that all ranks write to. Results leave it only once they are complete."""
    peers = world()
    out.mkdir(parents=True, exist_ok=True)
    staging = Path(
        peers.gather(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=out) if peers.rank == 0 else "")[0]
    )
    try:
        yield staging
    finally:
        if peers.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _save_part(
    explanation: Explanation, part: Part, loaded: Loaded, output: Output, staging: Path
) -> list[dict[str, Any]]:
    """Writes the part's scores and pictures, and returns its rows of the table."""
    np.save(staging / f"{part.index}.npy", explanation.scores.cpu().numpy())
    rows = []
    for row, features in enumerate(explanation.top(output.top)):
        place = part.rows[row]
        if place < output.pictures:
            _draw(explanation, row, staging / f"explained-{place:04}.png")
        if explanation.batch.feature_names is None and explanation.scores.ndim > 2:
            shape = explanation.scores.shape[1:]
            features = [str(tuple(map(int, np.unravel_index(one, shape)))) for one in features]
        prediction = explanation.prediction(row)
        top = {f"top {rank}": str(feature) for rank, feature in enumerate(features, 1)}
        rows.append({"number": place, "input": loaded.names[place], "prediction": prediction, **top})
    return rows


def _draw(explanation: Explanation, row: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=explanation.inches, layout="constrained")
    explanation.draw(figure.add_subplot(), row)
    figure.savefig(path, dpi=_PICTURE_DPI)


def _publish(parts: int, table: list[dict[str, Any]], output: Output, staging: Path) -> None:
    from pandas import DataFrame

    _join_scores(parts, len(table), staging)
    # With a byte-order mark, Excel reads it as UTF-8.
    (staging / TOP_FILE).write_text(csv_text(DataFrame(table)), "utf-8-sig", errors="replace", newline="")
    if output.pictures:
        (output.out / PICTURES).mkdir(exist_ok=True)
    for path in output.earlier_results():
        path.unlink()
    for picture in list(staging.glob("*.png")):
        shutil.move(picture, output.out / PICTURES / picture.name)
    for name in _FILES:
        (staging / name).replace(output.out / name)


def _join_scores(parts: int, inputs: int, staging: Path) -> None:
    """Texts differ in their number of words, so rows are padded with zeros to the longest."""
    files = [staging / f"{index}.npy" for index in range(parts)]
    shapes, dtypes = zip(
        *((one.shape[1:], one.dtype) for one in (np.load(file, "r") for file in files)), strict=True
    )
    if len(set(shapes)) > 1 and max(map(len, shapes)) > 1:
        raise ValueError("the inputs differ in size; give the classifier a resize and a crop")
    shape = max(shapes)
    header = {"descr": dtypes[0].str, "fortran_order": False, "shape": (inputs, *shape)}
    with (staging / SCORES_FILE).open("wb") as joined:
        np.lib.format.write_array_header_1_0(joined, header)
        for scores in map(np.load, files):
            padded = np.zeros((len(scores), *shape), dtypes[0])
            padded[:, : scores.shape[1]] = scores
            joined.write(padded.data)


def _short(name: Any) -> str:
    text = "".join(one if one.isprintable() else " " for one in str(name))
    return text if len(text) <= _PRINTED_CHARACTERS else f"{text[: _PRINTED_CHARACTERS - 3]}..."


def _print(table: list[dict[str, Any]], output: Output) -> None:
    for row in table[:_PRINTED_INPUTS]:
        _, name, prediction, *features = map(_short, row.values())
        name = f"input {name}" if isinstance(row["input"], int) else name
        print(f"{name}\n  {prediction}: {' | '.join(features)}")
    if len(table) > _PRINTED_INPUTS:
        print(f"... and {len(table) - _PRINTED_INPUTS:,} more")
    drawn = min(output.pictures, len(table))
    pictures = f" and {drawn} picture{'s' * (drawn > 1)}" if drawn else ""
    print(f"\nWrote {SCORES_FILE}, {TOP_FILE}{pictures} to {output.out}")
