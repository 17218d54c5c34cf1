"""A CSV file as spreadsheets save it: any separator and decimal mark, with title lines and blank rows."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from egopipe.base.errors import InputError

_SEPARATORS = (";", "\t", ",", "|")  # of two that fit equally, the first: a comma may be a decimal mark
_ROWS_BEFORE_HEADER = 50
_TRUTH = {"true": "1", "false": "0"}
_NUMBER_LIKE = re.compile(r"\[.*\]|[-+\u2212]?(nan|inf|[\d.,][\d.,'\s]*(e[-+]?\d+)?)|true|false", re.I | re.S)
# In these two, {0} is the decimal mark and {1} the mark between thousands.
# Numbers in which the last mark can only be a decimal one: "0.125" and "1.25", but not "1.125".
_PROOF_OF_DECIMAL = (
    r"(?m)^[-+]?(0?{0}\d+|\d{{4,}}{0}\d+|\d+{0}(\d{{0,2}}|\d{{4,}}|\d+[eE].*)|.*{1}\d+{0}\d*)$"
)
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({1}\d{{3}})+({0}\d*)?"


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Spreadsheet:
    """Cells become numbers only when their column is asked for, so that others may hold anything."""

    def __init__(self, path: Path) -> None:
        self._path = path
        decoded = from_bytes(
            path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
        ).best()
        text = str(decoded or "").lstrip("\ufeff")
        try:
            self._separator, header_row, first_row = self._find_header(text)
            rows = list(_rows(text, self._separator))
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV table: {error}. Save it again as CSV.") from error
        self._header, self._rows = rows[header_row].cells, rows[first_row:]
        self.names = [name for name in self._header if name]
        for row in self._rows:
            if any(row.cells[len(self._header) :]):
                raise InputError(
                    f"Line {row.line} of {path} has {len(row.cells)} cells, and the header has "
                    f"{len(self._header)}. If commas are also its decimal marks, save it with semicolons."
                )

    def texts(self, name: str) -> list[str]:
        if self._header.count(name) > 1:
            raise InputError(f"{self._path} has several columns named {name!r}. Rename all but one.")
        position = self._header.index(name)
        return [row.cells[position] if position < len(row.cells) else "" for row in self._rows]

    def numbers(self, name: str) -> np.ndarray:
        marks = self._marks
        values = []
        for row, cell in zip(self._rows, self.texts(name), strict=True):
            try:
                values.append(_list_of_numbers(cell) if cell.startswith("[") else [_number(cell, *marks)])
            except ValueError as error:
                raise InputError(
                    f"Line {row.line} of {self._path} has {repr(cell[:40]) if cell else 'nothing'} in the "
                    f"column {name!r}, where a number belongs. Correct the cell, or choose other columns."
                ) from error
            if len(values[-1]) != len(values[0]):
                raise InputError(
                    f"Line {row.line} of {self._path} has {len(values[-1])} numbers in the column {name!r}, "
                    f"and its first row has {len(values[0])}. Correct the cell."
                )
        return np.array(values)

    @cached_property
    def _marks(self) -> tuple[str, str]:
        """The decimal mark and the mark between thousands."""
        cells = (cell for row in self._rows for cell in row.cells if "," in cell or "." in cell)
        numbers = "\n".join(_plain(cell) for cell in cells if cell[0] != "[" and _NUMBER_LIKE.fullmatch(cell))
        if "," not in numbers or re.search(_PROOF_OF_DECIMAL.format(r"\.", ","), numbers):
            return ".", ","
        if re.search(_PROOF_OF_DECIMAL.format(",", r"\."), numbers) or (
            self._separator == ";" and "." not in numbers
        ):
            return ",", "."
        example = next(number for number in numbers.split() if "," in number)
        raise InputError(
            f"{self._path} has numbers such as {example}, whose comma may be a decimal mark or may separate "
            "thousands. Save it with decimal points and no other marks."
        )

    def _find_header(self, text: str) -> tuple[str, int, int]:
        """The separator and row that give the most names above numbers, and the first row of numbers."""
        candidates = []
        for separator in _SEPARATORS:
            rows = [row.cells for row in islice(_rows(text, separator), _ROWS_BEFORE_HEADER)]
            for position, cells in enumerate(rows):
                names = {cell for cell in cells if cell and not _NUMBER_LIKE.fullmatch(cell)}
                if names and (distance := _distance_to_numbers(cells, rows[position + 1 : position + 3])):
                    pairs = zip(cells, rows[position + distance], strict=False)
                    headed = sum(name in names and bool(_NUMBER_LIKE.fullmatch(cell)) for name, cell in pairs)
                    rank = (headed, len(names), -distance)
                    candidates.append((rank, (separator, position, position + distance)))
        if not candidates:
            raise InputError(
                f"{self._path} has no row of column names with numbers below it. "
                "Add a header such as `state_0,state_1,action_0`."
            )
        return max(candidates, key=lambda candidate: candidate[0])[1]


def _distance_to_numbers(header: list[str], below: list[list[str]]) -> int | None:
    """1 if numbers follow at once, and 2 if a row of units lies between."""
    has_numbers = [any(map(_NUMBER_LIKE.fullmatch, cells)) for cells in below]
    if has_numbers == [False, True] and len(header) == len(below[1]) < 2 * sum(map(bool, below[0])):
        return 2
    return 1 if has_numbers[:1] == [True] else None


def _rows(text: str, separator: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield _Row(reader.line_num, stripped)


def _number(cell: str, decimal: str, grouping: str) -> float:
    text = _plain(_TRUTH.get(cell.lower(), cell))
    if grouping in text and re.fullmatch(_GROUPED.format(re.escape(decimal), re.escape(grouping)), text):
        text = text.replace(grouping, "")
    if grouping in text or "_" in text:
        raise ValueError(cell)
    return float(text.replace(decimal, "."))


def _plain(number: str) -> str:
    """Without typographic minus signs, and without spaces or apostrophes between thousands."""
    if number.isascii() and " " not in number and "'" not in number:
        return number
    return re.sub(r"(?<=\d)['\s](?=\d{3}(\D|$))", "", number.replace("\u2212", "-"))


def _list_of_numbers(cell: str) -> list[float]:
    """As pandas writes a column of lists or of arrays."""
    return [float(part) for part in re.findall(r"[^\s,\[\]]+", cell)]
