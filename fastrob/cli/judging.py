"""`fastrob compare`, `evaluate` and `report`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastrob.checks import one_of
from fastrob.cli.arrays import path_and_key, read_array
from fastrob.cli.job import Job, Loaded, names_in
from fastrob.cli.methods import listed_methods, loaded_methods, options_of
from fastrob.cli.saved import QUESTION_FILE, SCORES_FILE, Saved
from fastrob.criteria import HIGHER_IS_BETTER
from fastrob.domains.text.classifier import TextClassifier
from fastrob.solver import Search
from fastrob.study import compare, load_report
from fastrob.study.ranks import world

_REPORT_FILES = ("summary.csv", "report.html")


@dataclass(frozen=True)
class Judging:
    """The fields are the options of the same names."""

    criteria: str
    effort: float | None
    reference: str | None
    out: Path | None
    gallery: int = 6
    keep: str | None = None

    def run(self, job: Job, methods_for: Callable[[Loaded], Any], **keywords: Any) -> None:
        criteria = [one_of("criterion", name, HIGHER_IS_BETTER) for name in names_in(self.criteria)]
        solver = None if self.effort is None else Search(self.effort)
        loaded = job.load()
        report = compare(
            loaded.classifier,
            loaded.x,
            methods_for(loaded),
            criteria=criteria,
            out=self.out,
            solver=solver,
            reference=_number_or_name(self.reference),
            gallery=self.gallery,
            keep=None if self.keep is None else [name for name in names_in(self.keep) if name != "none"],
            **loaded.question | keywords,
        )
        if world().rank == 0:
            print(report)
            if self.out is not None:
                print("\nWrote", " and ".join(str(self.out / name) for name in _REPORT_FILES))


def _number_or_name(value: str | None) -> float | str | None:
    try:
        return None if value is None else float(value)
    except ValueError:
        return value


def compare_methods(
    job: Job,
    judge: Judging,
    listed: str,
    budget: int | None,
    given: Sequence[str] = (),
    pool: str | None = None,
) -> None:
    methods = listed_methods(listed)
    judge.run(
        job, lambda loaded: loaded_methods(methods), options=options_of(methods, given, budget), pool=pool
    )


def evaluate_scores(
    job: Job, judge: Judging, scores: list[str], pool: str | None, *, own_norm: bool = False
) -> None:
    """With `own_norm`, folders from `fastrob explain` bring their norm in place of the job's."""
    methods = {}
    for given in scores:
        label, _, where = given.partition("=")
        if not where or path_and_key(given)[0].exists():
            label, where = "", given
        path, key = path_and_key(where)
        label = label or key or (path.resolve().name if path.is_dir() else path.stem)
        label = "random (given)" if label == "random" else label
        if label in methods:
            raise ValueError(f"two --scores would be labelled {label!r}; write --scores LABEL={where}")
        path.stat()
        described = (path / QUESTION_FILE).exists()
        methods[label] = (
            Saved.at(path) if described else read_array(path / SCORES_FILE if path.is_dir() else path, key)
        )
    keywords = {"pool": pool} | ({"norm": None} if own_norm else {})
    judge.run(job, lambda loaded: methods if job.limit is None else _first_rows(methods, loaded), **keywords)


def _first_rows(methods: dict[str, Any], loaded: Loaded) -> dict[str, Any]:
    """The scores of the inputs that --limit keeps, without the padding for longer texts further on."""
    classifier, width = loaded.classifier, None
    if isinstance(classifier, TextClassifier):
        width = max(len(classifier.reader(text).words) for text in loaded.x)

    def first(scores: Any) -> Any:
        if isinstance(scores, Saved):
            return scores.cut_to(first(scores.scores))
        return scores[: len(loaded.names), : width if scores.ndim == 2 else None]

    return {label: first(scores) for label, scores in methods.items()}


def show_report(folder: Path, form: str, partial: bool) -> None:
    report = load_report(folder, partial=partial)
    print((str(report) if form == "text" else getattr(report, f"to_{form}")()).rstrip("\n"))
    for name, write in zip(_REPORT_FILES, (report.to_csv, report.to_html), strict=True):
        if not partial and not (folder / name).exists():
            write(folder / name)
