"""The result of a comparison."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrob.study import page, tables
from fastrob.study.figures import draw_curves
from fastrob.study.files import write_atomically
from fastrob.study.findings import Findings
from fastrob.study.folder import MANIFEST, RunFolder
from fastrob.study.results import Results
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
    """

    def __init__(self, manifest: dict[str, Any], results: Results) -> None:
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

    def __str__(self) -> str:
        table = tables.plain(tables.cells(self.findings))
        return "\n".join([table, "", tables.LEGEND.replace("Bold", "Starred"), "", *self.verdict()])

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
    parts = run.read_all(manifest)
    finished = [part for part in parts if part is not None]
    if not finished or (len(finished) < len(parts) and not partial):
        raise ValueError(
            f"{run.path} is unfinished: {len(parts) - len(finished)} of its {len(parts)} parts are missing "
            f"or damaged. Repeat the comparison to resume it{', or pass partial=True' if finished else ''}"
        )
    return Report(manifest, Results.joined(finished))


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        write_atomically(path, text)
    return text
