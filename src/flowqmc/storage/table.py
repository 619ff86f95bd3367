"""Columns of numbers in a text file, as programs and spreadsheets write them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SEPARATORS = "\t;|,"  # in this order, since a comma may also be the decimal mark
_SAMPLED_ROWS = 50
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_BOOKKEEPING = re.compile(r"|.*__|\.?(chain|draw|iteration)|unnamed: \d+", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)
_UNIT = re.compile(r"-*|[(\[][^\d\W].*[)\]]|[(\[][-%][)\]]")  # such as (km) or [-]
_END_OF_WARMUP = "# Adaptation terminated"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Table(Mapping[str, np.ndarray]):
    """Columns by name. Each is parsed when it is asked for, so the others may hold text.

    Without a header, the columns are named by their positions, from 1.
    """

    def __init__(self, path: Path, header: list[str] | None, rows: list[_Row]) -> None:
        self.path, self.has_header, self._rows = path, header is not None, rows
        self.columns = header or [str(i + 1) for i in range(len(rows[0].cells))]
        self._positions = {name: i for i, name in enumerate(self.columns)}

    def __getitem__(self, name: str) -> np.ndarray:
        position = self._positions[name]
        if self.columns.count(name) > 1:
            raise ValueError(f"{self.path} has more than one column named {name!r}")
        return np.array([self._value(row, position) for row in self._rows])

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def _value(self, row: _Row, position: int) -> float:
        cell = row.cells[position]
        if cell.casefold() in _MISSING:
            return math.nan
        value = None if self._has_decimal_comma and "." in cell else _number(cell)
        if value is None:
            beside = " beside others with a decimal comma" if self._has_decimal_comma else ""
            raise ValueError(
                f"{self.path}, line {row.line}, column {self.columns[position]!r}: {cell!r} is not "
                f"a plain number{beside}"
            )
        return value

    @cached_property
    def _has_decimal_comma(self) -> bool:
        cells = [(row.line, cell) for row in self._rows for cell in row.cells if "," in cell]
        numbers = [(line, cell) for line, cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
        if numbers and all(_THOUSANDS.fullmatch(cell) for _, cell in numbers):
            raise ValueError(
                "{}, line {}: the comma in {!r} could mark decimals or thousands; save the numbers "
                "with a decimal point and no grouping".format(self.path, *numbers[0])
            )
        return bool(numbers)


def read_table(path: Path) -> Table:
    """The table in a file, without any title, units, comments, empty rows or warm-up draws."""
    try:
        rows = _rows(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, csv.Error):
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    content = [row for row in rows if not (_is_comment(row) or _holds_units(row))]
    numeric = _numeric_columns(content[-_SAMPLED_ROWS:])
    start = next((i for i, row in enumerate(content) if _is_data(row, numeric)), None)
    if start is None:
        raise ValueError(f"{path} holds no rows of numbers")
    header, data = _split(path, content, start, numeric)
    comments = [row for row in rows if _is_comment(row)]
    header = header or _header_in_comment(comments, data[0])
    if ends := [row.line for row in comments if row.cells[0] == _END_OF_WARMUP]:
        data = _without_warmup(data, header, ends)
    data = [row for row in data if row.cells != header]  # as where files were joined
    _check_rows(path, header, data)
    return Table(path, header, data)


def is_bookkeeping(name: str) -> bool:
    """Whether a column is a sampler's own, or a row number, rather than a variable."""
    return bool(_BOOKKEEPING.fullmatch(name))


def as_csv(names: Sequence[str], values: np.ndarray) -> str:
    """A table in full precision, whose names no spreadsheet takes for formulas."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow("'" + name if name.startswith(_FORMULA_STARTS) else name for name in names)
    writer.writerows(values.tolist())
    return text.getvalue()


def _rows(text: str) -> list[_Row]:
    """The rows that are not empty, split at the separator that most of the last lines have."""
    lines = text.split("\n")
    sample = [line for line in lines if line.strip() and line[0] != "#"][-_SAMPLED_ROWS:]

    def splits(separator: str) -> bool:
        rows = csv.reader(sample, delimiter=separator)
        return sum(len(cells) > 1 for cells in rows) > len(sample) / 2

    separator = next(filter(splits, _SEPARATORS), None)
    if separator is None and splits(" "):
        separator, lines = " ", [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator or ",", skipinitialspace=True)
    rows = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("#") and not _SPREADSHEET_ERROR.fullmatch(row.cells[0])


def _holds_units(row: _Row) -> bool:
    return all(map(_UNIT.fullmatch, row.cells))


def _numeric_columns(sample: list[_Row]) -> list[int]:
    """The positions at which the longest rows mostly hold numbers."""
    found = [[i for i, c in enumerate(row.cells) if _number(c) is not None] for row in sample]
    counts = np.bincount([i for positions in found for i in positions], minlength=1)
    return np.flatnonzero(counts > counts.max() / 2).tolist()


def _is_data(row: _Row, numeric: list[int]) -> bool:
    """Names may be whole numbers, such as years, but hardly fractions."""
    cells = [row.cells[i] for i in numeric if i < len(row.cells)]
    numbers = [number for number in map(_number, cells) if number is not None]
    return len(numbers) > len(numeric) / 2 or any(number % 1 > 0 for number in numbers)


def _split(
    path: Path, content: list[_Row], start: int, numeric: list[int]
) -> tuple[list[str] | None, list[_Row]]:
    """The header, which is the last full row above the numbers, and the rows from those on."""
    first = content[start].cells
    counting = [str(i) for i in range(len(first))]
    if len(first) > 1 and first in (counting, ["", *counting[:-1]]):  # pandas's default names
        return first, content[start + 1 :]
    for index in reversed(range(start)):
        cells = content[index].cells
        if len(cells) == len(first) - 1 > 1:  # R names no column of row names
            cells = ["", *cells]
        named = [i == 0 or cells[i].casefold() not in _MISSING for i in numeric if i < len(cells)]
        if len(named) == len(numeric) and all(named):
            return cells, content[index + 1 :]
    if start:
        raise ValueError(
            f"{path}, line {content[start - 1].line}: expected a name for each of the "
            f"{len(first)} columns of line {content[start].line}, got {content[start - 1].cells}"
        )
    return None, content


def _header_in_comment(comments: list[_Row], first: _Row) -> list[str] | None:
    """The names on a comment line just above the numbers, as `numpy.savetxt` writes them."""
    for line, (opening, *rest) in comments:
        if line == first.line - 1:
            opening = opening.removeprefix("#").strip()
            headers = [opening, *rest], rest if not opening else []
            return next((names for names in headers if len(names) == len(first.cells)), None)
    return None


def _without_warmup(data: list[_Row], header: list[str] | None, ends: list[int]) -> list[_Row]:
    """Each chain's rows from the end of its warm-up on."""
    starts = [0, *(row.line for row in data if row.cells == header)]
    warmups = [(max(start for start in starts if start < end), end) for end in ends]
    return [row for row in data if not any(start < row.line < end for start, end in warmups)]


def _check_rows(path: Path, header: list[str] | None, data: list[_Row]) -> None:
    if not data:
        raise ValueError(f"{path} holds no rows of numbers")
    width = len(header or data[0].cells)
    for line, cells in data:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"{path}, line {line}: expected {width} cells, got {len(cells)}: {cells[:8]}"
            )
    if any(map(_SUMMARY.fullmatch, data[-1].cells)):
        raise ValueError(f"{path}, line {data[-1].line}: this row is a summary; remove it")


def _number(cell: str) -> float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return None
