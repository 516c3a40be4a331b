"""The result of a comparison."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastrob.checks import one_of
from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.study import format_1, page, tables
from fastrob.study.figures import draw_curves
from fastrob.study.files import write_atomically
from fastrob.study.findings import Findings
from fastrob.study.folder import MANIFEST, RunFolder
from fastrob.study.kept import Kept
from fastrob.study.manifest import Manifest, parts_of
from fastrob.study.records import Ranking, Record
from fastrob.study.results import Results, rankings_by_criterion
from fastrob.study.verdict import headline, verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

PathLike = str | os.PathLike[str]


class Report:
    """What `compare` found. Each `to_` method returns text, and writes it too if it is given a path.

    Attributes:
        methods, criteria: their names, in the order of the tables.
        inputs: how many were judged.
        settings: the judge's settings and the seed, with "methods", "model", "data" and "versions".
        reused: by method, the share of its curves that `compare` took from the run folder.
    """

    def __init__(self, manifest: dict[str, Any], results: Results, kept: Kept | None = None) -> None:
        self._kept, self.reused = kept, dict.fromkeys(manifest["methods"], 1.0)
        findings = self.findings = Findings(manifest, results)
        self.methods, self.criteria, self.inputs = findings.methods, findings.criteria, findings.inputs
        recorded = {name: manifest[name] for name in ("methods", "model", "data", "versions")}
        self.settings: dict[str, Any] = copy.deepcopy(manifest["settings"] | recorded)

    def verdict(self) -> list[str]:
        """The finding, a line for each criterion, and what to bear in mind."""
        return verdict(self.findings)

    def table(self) -> "DataFrame":
        """A row per method: each criterion's mean AUC, 95 % interval and capped share, and the costs."""
        return tables.summary(self.findings)

    def pairwise(self) -> "DataFrame":
        """A row per criterion and pair of methods: the first's lead, and whether it is beyond chance."""
        return tables.pairwise(self.findings)

    def controls(self) -> "DataFrame":
        """A row per criterion and method with smooth maps: its lead over its own maps of other inputs."""
        return tables.controls(self.findings)

    def attributions(self, method: str, criterion: str | None = None) -> Tensor:
        """(inputs, *feature shape) the scores that were judged, by default on the first criterion."""
        return self._kept_with("scores").scores(self._ranking(method, criterion or self.criteria[0]))

    def witnesses(self, method: str, criterion: str = "necessity") -> Tensor:
        """(inputs, points, *input shape) the flip behind each point; x itself where none was found."""
        ranking = self._ranking(method, one_of("criterion", criterion, ROBUSTNESS_CRITERIA))
        return self._kept_with("witnesses").witnesses(ranking, criterion)

    def per_input(self) -> "DataFrame":
        """A row per input, criterion and method."""
        return tables.per_input(self.findings)

    def plot(self) -> "Figure":
        """Each method's mean curve on each criterion, with 95 % bootstrap bands."""
        from matplotlib import pyplot

        return draw_curves(self.findings, pyplot.figure())

    def to_csv(self, path: PathLike | None = None) -> str:
        return _written(tables.csv_text(self.table().reset_index()), path)

    def to_markdown(self, path: PathLike | None = None) -> str:
        return _written(tables.markdown(tables.cells(self.findings)), path)

    def to_latex(self, path: PathLike | None = None) -> str:
        """A tabular that needs the booktabs package."""
        return _written(tables.latex(tables.cells(self.findings)), path)

    def to_html(self, path: PathLike | None = None) -> str:
        return _written(page.render(self.findings), path)

    def save(self, folder: PathLike) -> None:
        """Writes `summary.csv` and `report.html`."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.to_csv(folder / "summary.csv")
        self.to_html(folder / "report.html")

    def _ranking(self, method: str, criterion: str) -> Ranking:
        rankings = rankings_by_criterion(self.findings.manifest)[
            one_of("criterion", criterion, self.criteria)
        ]
        return rankings[self.methods.index(one_of("method", method, self.methods))]

    def _kept_with(self, name: str) -> Kept:
        if self._kept is None or name not in self.settings["keep"]:
            raise ValueError(f"this comparison has not kept the {name}; give compare keep=[{name!r}]")
        return self._kept

    def __str__(self) -> str:
        table = tables.plain(tables.cells(self.findings))
        return "\n".join([table, "", tables.legend(self.findings, "Starred"), "", *self.verdict()])

    def __repr__(self) -> str:
        return f"Report(inputs={self.inputs}, methods={len(self.methods)}: {headline(self.findings)})"


def load_report(folder: PathLike, *, partial: bool = False) -> Report:
    """Opens a run folder, without the model or the data.

    Args:
        partial: report on the inputs finished so far; an unfinished run is otherwise refused.
    """
    run = RunFolder(folder)
    try:
        manifest = run.manifest()
    except FileExistsError:
        manifest = None
    if manifest is None:
        raise FileNotFoundError(f"{run.path} is not a run folder: it has no {MANIFEST} from compare")
    if manifest.get("mixed"):
        raise ValueError(
            f"{run.path} was stopped while it replaced results whose method or reference had changed. "
            "Repeat the comparison to finish it"
        )
    if manifest["fastrob_run_format"] == 1:
        parts = [part for part in format_1.read_parts(run.path, manifest) if part is not None]
        report = Report(manifest, Results.joined(parts)) if parts else None
    else:
        report = report_of(manifest, Kept(stored_records(run, manifest), run))
    inputs = manifest["data"]["inputs"]
    lacking = inputs - (0 if report is None else report.inputs)
    if report is None or (lacking and not partial):
        raise ValueError(
            f"{run.path} is unfinished: the results of {lacking:,} of its {inputs:,} inputs are missing or "
            f"damaged. Repeat the comparison to resume it{', or pass partial=True' if report else ''}"
        )
    return report


def stored_records(folder: RunFolder, manifest: Manifest) -> dict[range, Record]:
    """Those that are there and sound, without their scores and witnesses."""
    records = {
        rows: folder.read(manifest["id"], rows, inputs, ()) for rows, inputs in parts_of(manifest).items()
    }
    return {rows: record for rows, record in records.items() if record is not None}


def report_of(manifest: Manifest, kept: Kept) -> Report | None:
    """On the parts that have every result, if there are any."""
    parts = {rows: Results.of_part(manifest, rows, record) for rows, record in kept.records.items()}
    whole = {rows: part for rows, part in parts.items() if part is not None}
    if not whole:
        return None
    records = {rows: kept.records[rows] for rows in whole}
    return Report(manifest, Results.joined(list(whole.values())), Kept(records, kept.folder))


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        write_atomically(path, text)
    return text
