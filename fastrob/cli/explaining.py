"""`fastrob explain`: scores, top features and pictures, made a part of the inputs at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastrob.cli.job import Job
from fastrob.cli.methods import listed_methods, loaded_methods, options_of
from fastrob.cli.results import Results, Row, checked_runner, first_cells, written
from fastrob.cli.saved import QUESTION_FILE, SCORES_FILE, joined_questions, question_in
from fastrob.explainers import METHODS
from fastrob.explainers.explain import check_options
from fastrob.explainers.options import Options
from fastrob.study.entries import contender_of
from fastrob.study.runner import Part

_FILES = ("top.csv", QUESTION_FILE, SCORES_FILE)


@dataclass(frozen=True)
class Output:
    """The fields are the options of the same names."""

    out: Path
    top: int
    pictures: int
    overwrite: bool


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
    results = Results(output.out, output.pictures, output.overwrite, _FILES, "explained")
    results.check(job.data)
    loaded = job.load()
    contender = contender_of(label, loaded_methods(methods)[label], options, None)
    runner = checked_runner(loaded)
    contender = contender.prepared(runner)

    with results.staging() as staging:

        def work(part: Part) -> tuple[list[Row], dict[str, Any]]:
            explanation, _ = contender.explain(part, contender.optimised_for("necessity"))
            results.save(staging, part, explanation.scores, explanation)
            rows = first_cells(explanation, part, loaded)
            for row, features in zip(rows, explanation.top(output.top), strict=True):
                row |= {f"top {rank}": one for rank, one in enumerate(written(explanation, features), 1)}
            return rows, question_in(explanation)

        tables, questions = zip(*runner.run(work, "explain").values(), strict=True)
        if runner.peers.rank == 0:
            table = [row for rows in tables for row in rows]
            (staging / QUESTION_FILE).write_text(joined_questions(questions), "utf-8")
            results.publish(staging, len(runner.parts), table)
            results.announce(table, [[row[key] for key in row if key.startswith("top ")] for row in table])
