"""The report's tables, as frames and as text. Users' text stays text in each format."""

import math
import re
from dataclasses import astuple, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrob.criteria import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA
from fastrob.study.controls import Control
from fastrob.study.findings import Findings
from fastrob.study.verdict import percent

if TYPE_CHECKING:
    from pandas import DataFrame

NOT_APART = "cannot be told apart"
_AGAINST_CONTROL = {1: "better than its control", 0: NOT_APART, -1: "worse than its control"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$#!:@]")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "–": "--"}
    # At the start of a row, these would be read as options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
)


def legend(findings: Findings, marked: str = "Bold") -> str:
    best = f"{marked}: the best mean, and any that cannot be told apart from it."
    if findings.inputs < findings.inputs_needed:
        best = "There are too few inputs to mark any as the best."
    return (
        f"Mean area under the curve, with its 95% bootstrap interval. {best} Seconds and gradients are per "
        "input and ranking."
    )


def summary(findings: Findings) -> "DataFrame":
    from pandas import DataFrame, Index

    columns: dict[str, Any] = {}
    for name, standing in findings.standings.items():
        columns |= {name: standing.mean, f"{name}_low": standing.low, f"{name}_high": standing.high}
        if name in ROBUSTNESS_CRITERIA:
            columns[f"{name}_capped"] = standing.capped
    results = findings.results
    columns |= {"seconds": results.seconds.mean((0, 1)), "gradients": results.gradients.mean((0, 1))}
    return DataFrame(columns, Index(findings.methods, name="method"))


def pairwise(findings: Findings) -> "DataFrame":
    from pandas import DataFrame

    names = findings.methods
    return DataFrame(
        {
            "criterion": criterion,
            "first": names[pair.first],
            "second": names[pair.second],
            **{name: getattr(pair, name) for name in ("lead", "low", "high", "wins", "p", "p_holm")},
            "distinct": pair.distinct,
            "survives_caps": pair.survives_caps,
            "verdict": f"{names[pair.first]} is better" if pair.distinct else NOT_APART,
        }
        for criterion, standing in findings.standings.items()
        for pair in standing.pairs
    )


def controls(findings: Findings) -> "DataFrame":
    from pandas import DataFrame

    rows = [
        (criterion, findings.methods[method], *astuple(one), one.distinct, _AGAINST_CONTROL[one.sign])
        for criterion, by_method in findings.controls.items()
        for method, one in by_method.items()
    ]
    return DataFrame(
        rows, columns=["criterion", "method", *(one.name for one in fields(Control)), "distinct", "verdict"]
    )


def per_input(findings: Findings) -> "DataFrame":
    from pandas import DataFrame, MultiIndex

    results = findings.results
    levels = {"input": results.position.tolist(), "criterion": findings.criteria, "method": findings.methods}
    columns = {
        "label": results.label.repeat(len(findings.criteria) * len(findings.methods)),
        "auc": np.stack([standing.auc for standing in findings.standings.values()], 1).ravel(),
        "capped": results.capped.mean(3).ravel(),
        "judge_gradients": results.judge_gradients.ravel(),
    }
    return DataFrame(
        columns, MultiIndex.from_product(list(levels.values()), names=list(levels))
    ).reset_index()


def csv_text(frame: "DataFrame") -> str:
    """The frame without its index. Text that a spreadsheet would run gets an apostrophe in front."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    return frame.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n")


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    bold: bool = False


def cells(findings: Findings) -> list[list[Cell]]:
    """The summary rounded for reading, with its header as the first row."""
    frame = summary(findings)
    columns = [[Cell("method"), *map(Cell, findings.methods)]]
    for name, standing in findings.standings.items():
        digits = decimals(standing.mean)
        leaders = standing.leaders if findings.inputs >= findings.inputs_needed else []
        means = [
            Cell(f"{mean:z.{digits}f}", interval(low, high, digits), method in leaders)
            for method, (mean, low, high) in enumerate(
                zip(standing.mean, standing.low, standing.high, strict=True)
            )
        ]
        columns.append([Cell(f"{name} {'↑' if HIGHER_IS_BETTER[name] else '↓'}"), *means])
        if standing.capped.any():
            columns.append([Cell("capped"), *(Cell(percent(share)) for share in standing.capped)])
    columns += [
        [Cell(name), *(Cell(_cost(cost)) for cost in frame[name])] for name in ("seconds", "gradients")
    ]
    return [list(row) for row in zip(*columns, strict=True)]


def decimals(values: Any) -> int:
    """Enough for three significant digits in the smallest value, and at most five in the largest."""
    sizes = np.abs(values)
    if not sizes.any():
        return 0
    return max(0, 2 - math.floor(math.log10(max(sizes.min(), sizes.max() / 100))))


def interval(low: float, high: float, digits: int) -> str:
    return "" if math.isnan(low) else f"[{low:z.{digits}f}, {high:z.{digits}f}]"


def _cost(value: float) -> str:
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if value >= 100 else "<0.001" if 0 < value < 0.001 else f"{value:.2g}"


def plain(rows: list[list[Cell]]) -> str:
    """In ASCII but for the labels, so that any terminal or log can take it."""
    signs = str.maketrans({"↑": "(higher)", "↓": "(lower)", "–": "-"})
    lines = _aligned(
        [
            [f"{'*' * cell.bold}{cell.text} {cell.note}".strip().translate(signs) for cell in row]
            for row in rows
        ]
    )
    return "\n".join("  ".join(line) for line in lines)


def markdown(rows: list[list[Cell]]) -> str:
    def written(cell: Cell) -> str:
        text = _MARKDOWN.sub(r"\\\g<0>", cell.text)
        return f"{f'**{text}**' if cell.bold else text} {cell.note}".strip()

    header, *body = _aligned([[written(cell) for cell in row] for row in rows])
    rule = [":" + "-" * (len(header[0]) - 1), *("-" * (len(text) - 1) + ":" for text in header[1:])]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def latex(rows: list[list[Cell]]) -> str:
    """A tabular that needs the booktabs package."""

    def written(cell: Cell) -> str:
        text, note = re.sub(r"^-(?=\d)", "$-$", cell.text.translate(_LATEX)), cell.note.replace("-", "$-$")
        return (rf"\textbf{{{text}}}" if cell.bold else text) + (rf" {{\scriptsize {note}}}" if note else "")

    header, *body = (" & ".join(map(written, row)) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _aligned(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
