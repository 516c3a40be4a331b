"""A CSV file's cells as the numbers, times and categories that a tabular classifier knows."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrob.cli.sheets import Sheet, listed, plain, read_columns
from fastrob.domains.table.classifier import TabularClassifier
from fastrob.domains.table.columns import Category, Column, Number, as_cells
from fastrob.domains.table.rulers import Ruler, ruler_for

if TYPE_CHECKING:
    from pandas import DataFrame

_NO_VALUE = object()
_SIGNS = (".", ",")
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
_ONE_HOT = Category("one-hot", (False, True), 2, cost=1, may_be_missing=False, takes_unseen=False)


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}\s'’]\d{{3}})+"
    return re.compile(rf"[+\-−]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def read_frame(path: Path, classifier: TabularClassifier, encoding: str, decimal: str | None) -> "DataFrame":
    """The columns that the classifier reads. A cell's meaning comes from its column in the training rows."""
    from pandas import DataFrame

    if decimal not in (None, *_SIGNS):
        raise ValueError(f"--decimal must be '.' or ',', not {decimal!r}")
    features = {column.name: column for column in classifier.columns}
    columns = {str(name): features.get(name, _ONE_HOT) for name in classifier.template.columns}
    sheet = read_columns(path, list(columns), encoding)
    decimal = decimal or _decimal_sign(
        sheet, [name for name, one in columns.items() if _is_plain_number(one)]
    )
    return DataFrame(
        {
            name: as_cells(_values(sheet, str(name), columns[str(name)], decimal), dtype)
            for name, dtype in classifier.template.dtypes.items()
        }
    )


def _is_plain_number(column: Column) -> bool:
    return isinstance(column, Number) and type(column.ruler) is Ruler


def _values(sheet: Sheet, name: str, column: Column, decimal: str) -> list[Any]:
    cells = sheet.columns[name]
    values = {cell: _value(cell, column, decimal) for cell in set(cells)}
    for line, cell in zip(sheet.lines, cells, strict=True):
        if values[cell] is None:
            wanted = _wanted(column, decimal)
            seen = f"has {cell[:40]!r}" if cell else "is empty"
            raise ValueError(f"{sheet.path}, line {line}: column {name!r} {seen}, but needs {wanted}")
    # An encoder may tell None from NaN.
    missing = column.values[column.choices :][:1] if isinstance(column, Category) else ()
    return [missing[0] if values[cell] is _NO_VALUE else values[cell] for cell in cells]


def _wanted(column: Column, decimal: str) -> str:
    if isinstance(column, Category):
        return f"one of {listed([str(one) for one in column.values[: column.choices]])}"
    if _is_plain_number(column):
        return f"a plain {'whole ' * column.whole}number (the decimal sign is {decimal!r})"
    return f"{column.ruler.holds} written like {str(column.ruler.cells(np.array([column.typical]))[0])!r}"


def _value(cell: str, column: Column, decimal: str) -> Any:
    """None if the cell does not fit the column."""
    number, is_missing = _number(cell, decimal), plain(cell) in _MISSING
    if isinstance(column, Number):
        if is_missing:
            return math.nan if column.may_be_missing else None
        if not _is_plain_number(column):
            return column.ruler.read(cell)
        if number is None or not column.whole:
            return number
        return int(number) if number.is_integer() else None
    known = column.values[: column.choices]
    is_time = bool(known) and not isinstance(known[0], str | int | float)
    time = ruler_for(as_cells(known[:1], column.dtype)).read(cell) if is_time else None
    for matches in (
        [one for one in known if str(one) == cell],
        [one for one in known if plain(one) == plain(cell)],
        [one for one in known if not isinstance(one, str) and one in (number, time)],
    ):
        if len(matches) == 1:
            return matches[0]
    if is_missing:
        return _NO_VALUE if column.may_be_missing else None
    # An encoder may take a new category, but one that differs only in its signs is likelier a slip.
    if not column.takes_unseen or _letters(cell) in map(_letters, known):
        return None
    return cell if isinstance(known[0], str) else number


def _letters(value: object) -> str:
    return re.sub(r"\W", "", plain(value))


def _number(cell: str, decimal: str) -> float | None:
    if not _SPELLINGS[decimal].fullmatch(cell):
        return None
    return float(re.sub(rf"[^\deE+\-{decimal}]", "", cell.replace("−", "-")).replace(",", "."))


def _decimal_sign(sheet: Sheet, numeric: list[str]) -> str:
    """The sign that the file's own numbers settle, as 0.5 and 1.234,5 do, and 1,234 does not."""
    doubt = None
    for name in numeric:
        for line, cell in zip(sheet.lines, sheet.columns[name], strict=True):
            by_point, by_comma = (_number(cell, sign) for sign in _SIGNS)
            if (by_point is None) != (by_comma is None):
                return "." if by_comma is None else ","
            # Between commas, a point is a decimal sign.
            if not doubt and by_point != by_comma and (sheet.delimiter != "," or "," in cell):
                doubt = f"line {line}: {cell!r} in column {name!r} could be {by_point:g} or {by_comma:g}"
    if doubt:
        raise ValueError(f"{sheet.path}, {doubt}; give the decimal sign, as --decimal . or --decimal ,")
    return "."
