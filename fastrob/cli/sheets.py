"""Named columns from CSV and text files as people save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
MOST_BYTES = 2**30
_DELIMITERS = ",;\t|"
_MOST_ROWS_ABOVE_HEADER = 50
_FENCE = "```"  # Closes a table that was pasted from Markdown.

Row = tuple[int, list[str]]  # the line it starts on, and its cells


@dataclass(frozen=True)
class Sheet:
    """The wanted columns of a file."""

    path: Path
    lines: list[int]
    columns: dict[str, list[str]]
    delimiter: str


def plain(name: object) -> str:
    """A name without what people vary: letter case, spaces, underscores and the encoding of accents."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", str(name)).casefold()).strip()


def read_texts(path: Path, column: str | None, encoding: str) -> list[str]:
    """A column of texts. A .txt file has one per line, unless it starts with the header of a table."""
    text = _normalised(path, encoding)
    if path.suffix.lower() == ".txt" and column is None:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if not lines:
            raise ValueError(f"{path} holds no text")
        header = [plain(cell) for cell in lines[0].split("\t")]
        if "text" not in header:
            return lines
        if len(header) == 1 < len(lines):
            return lines[1:]
    return _texts(_sheet(path, text, [column or "text"], "name the column of texts with --column"))[0]


def read_pairs(path: Path, column: str | None, second: str, encoding: str) -> list[tuple[str, str]]:
    names = [column or "text", second]
    if plain(names[0]) == plain(second):
        raise ValueError(f"--second-column {second!r} is also the first; name the first with --column")
    mend = "name the two columns of texts with --column and --second-column"
    firsts, seconds = _texts(_sheet(path, _normalised(path, encoding), names, mend))
    return list(zip(firsts, seconds, strict=True))


def _normalised(path: Path, encoding: str) -> str:
    # These look alike in any editor, but a tokenizer may read them apart.
    return unicodedata.normalize("NFC", _read(path, encoding)).replace("\u00a0", " ")


def _texts(sheet: Sheet) -> list[list[str]]:
    for texts in sheet.columns.values():
        if "" in texts:
            line = sheet.lines[texts.index("")]
            raise ValueError(f"{sheet.path}, line {line}: the text is empty; remove the row")
    return list(sheet.columns.values())


def read_columns(path: Path, names: Sequence[str], encoding: str) -> Sheet:
    return _sheet(path, _read(path, encoding), names, "the model needs every column it was built with")


def _read(path: Path, encoding: str) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is past the limit of {MOST_BYTES // 2**30} GiB for a text file; split it")
    mend = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text; {mend}") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is damaged or not {encoding} text; {mend}")
    return text


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[Row]:
    """Skips empty rows. Malformed quotes raise `csv.Error` with the line, if `strict`."""
    csv.field_size_limit(MOST_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and cells != [_FENCE]:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error


def _header(path: Path, text: str, names: Sequence[str], mend: str) -> tuple[Row, list[str]]:
    """The row that holds all the names, and the delimiters that split it so."""
    wanted = set(map(plain, names))
    seen = [
        (row, delimiter)
        for delimiter in _DELIMITERS
        for row in islice(_rows(text, delimiter), _MOST_ROWS_ABOVE_HEADER + 1)
    ]
    if not seen:
        raise ValueError(f"{path} is empty")
    found = sorted((one for one in seen if wanted <= set(map(plain, one[0][1]))), key=lambda one: one[0][0])
    if not found:
        likeliest = max((cells for (_, cells), _ in seen), key=lambda cells: _likeness(cells, wanted))
        missing = [name for name in names if plain(name) not in map(plain, likeliest)]
        raise ValueError(f"{path} has no column {listed(missing)} among {listed(likeliest)}; {mend}")
    first, widest = found[0][0], max((row for row, _ in found), key=lambda row: sum(map(bool, row[1])))
    if widest[0] != first[0]:
        raise ValueError(
            f"{path}: lines {first[0]} and {widest[0]} could each be the header; remove one, or quote it"
        )
    return widest, [delimiter for row, delimiter in found if row == widest]


def _likeness(cells: list[str], wanted: set[str]) -> tuple[int, int]:
    """How much a row looks like the header: by the names it has, then by its short cells."""
    return len(wanted & set(map(plain, cells))), sum(0 < len(cell.split()) <= 2 for cell in cells)


def listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name[:40]!r}" for name in names[:12]) + (", ..." if len(names) > 12 else "")


def _sheet(path: Path, text: str, names: Sequence[str], mend: str) -> Sheet:
    header, delimiters = _header(path, text, names, mend)
    places = {name: _place(path, header[1], name) for name in names}
    problems = []
    # A header of one cell shows no delimiter, so each is tried until the rows fit.
    for delimiter in delimiters:
        try:
            rows = list(_body(text, delimiter, header))
            break
        except csv.Error as error:
            problems.append(error)
    else:
        raise ValueError(
            f"{path}, {problems[0]}. Put a cell that holds a delimiter or a quote in double quotes"
        )
    if not rows:
        raise ValueError(f"{path} has a header and no rows")
    columns = {name: [cells[place] for _, cells in rows] for name, place in places.items()}
    return Sheet(path, [line for line, _ in rows], columns, delimiter)


def _place(path: Path, header: list[str], name: str) -> int:
    exact = [place for place, cell in enumerate(header) if cell == name]
    places = exact or [place for place, cell in enumerate(header) if plain(cell) == plain(name)]
    if len(places) > 1:
        raise ValueError(f"{path} has {len(places)} columns called {name!r}; rename all but one")
    return places[0]


def _body(text: str, delimiter: str, header: Row) -> Iterator[Row]:
    start, names = header
    width = max(place for place, name in enumerate(names, 1) if name)
    above = "\n" * start  # Titles need not be valid CSV.
    for line, cells in _rows(above + "".join(text.split("\n", start)[start:]), delimiter, strict=True):
        if len(cells) < width or any(cells[len(names) :]) or len(cells) > len(names) == 1:
            raise csv.Error(f"line {line}: the header has {len(names)} cells, and this row {len(cells)}")
        if cells[0].removeprefix("\ufeff") != names[0] or cells[1:] != names[1:]:  # Joined files repeat it.
            yield line, cells
