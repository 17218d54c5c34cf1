"""Reads CSV files as spreadsheets save them: any separator and decimal mark, title lines and blank rows."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.text import SEPARATORS, CsvHeader, decode, header_candidates
from egopipe.config.findings import stopping

_MAX_BYTES, _MAX_LINES, _MAX_CELLS = 256 * 2**20, 2_000_000, 25_000_000
_ROWS_BEFORE_HEADER = 50
_TRUTH = {"true": "1", "false": "0"}
_NUMBER_LIKE = re.compile(r"\[.*\]|[-+\u2212]?(nan|inf|[\d.,][\d.,'\s]*(e[-+]?\d+)?)|true|false", re.I | re.S)
# In these two, {0} is the decimal mark and {1} the mark between thousands.
# Numbers in which the last mark can only be a decimal one: "0.125" and "1.25", but not "1.125".
_PROOF_OF_DECIMAL = (
    r"(?m)^[-+]?(0?{0}\d+|\d{{4,}}{0}\d+|\d+{0}(\d{{0,2}}|\d{{4,}}|\d+[eE].*)|.*{1}\d+{0}\d*)$"
)
_POINT, _COMMA = (".", ","), (",", ".")  # a decimal mark, and the mark between thousands
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({1}\d{{3}})+({0}\d*)?"


class Spreadsheet:
    """A CSV table. A column is parsed as numbers only on request, so unused columns may hold anything."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.warnings: list[str] = []
        self._with_gaps: Sequence[str] = ()
        self._used: Sequence[str] = ()
        self._check_size(path.stat().st_size, _MAX_BYTES, "bytes")
        text = decode(path.read_bytes())
        self._check_size(max(text.count("\n"), text.count("\r")), _MAX_LINES, "lines")
        self._check_size(max(map(text.count, SEPARATORS)), _MAX_CELLS, "cells")
        header, distance = self._find_header(text)
        self._separator, self._header = header.separator, header.cells
        self._rows = header.rows_below(text, path)[distance - 1 :]
        self.names = [name for name in self._header if name]
        for row in self._rows:
            if any(row.cells[len(self._header) :]):
                raise InputError(
                    f"Line {row.line} of {path} has {len(row.cells)} cells, and the header has "
                    f"{len(self._header)}. If commas are also its decimal marks, save it with semicolons."
                )

    def use(self, names: Sequence[str], with_gaps: Sequence[str] = ()) -> None:
        self._used, self._with_gaps = names, with_gaps

    def texts(self, name: str) -> list[str]:
        if self._header.count(name) > 1:
            raise InputError(f"{self._path} has several columns named {name!r}. Rename all but one.")
        position = self._header.index(name)
        return [row.cells[position] if position < len(row.cells) else "" for row in self._rows]

    def numbers(self, name: str) -> np.ndarray:
        """Parses a column as (rows, width). A cell holds one number or a list in brackets."""
        marks = self._marks(name)
        values = []
        for row, cell in zip(self._rows, self.texts(name), strict=True):
            if not cell and name in self._with_gaps:
                values.append([np.nan])
                continue
            try:
                values.append(_list_of_numbers(cell) if cell.startswith("[") else [_number(cell, *marks)])
            except ValueError as error:
                raise InputError(
                    f"Line {row.line} of {self._path} has {repr(cell[:40]) if cell else 'nothing'} in the "
                    f"column {name!r}, where a number is expected. Correct the cell, or choose other columns."
                ) from error
            if len(values[-1]) != len(values[0]):
                raise InputError(
                    f"Line {row.line} of {self._path} has {len(values[-1])} numbers in the column {name!r}, "
                    f"and its first row has {len(values[0])}. Correct the cell."
                )
        return np.array(values)

    def _marks(self, name: str) -> tuple[str, str]:
        """Returns a column's decimal mark and thousands separator.

        If its own numbers are ambiguous, the other chosen columns decide.
        """
        own = self._marked_numbers(name)
        if not own:
            return _POINT
        if proven := _proven_marks(own):
            return proven[0]
        # Every number here is like 1.234 or 1,234.
        mark = "," if "," in own else "."
        example = next(number for number in own.split() if mark in number)
        word, others = "comma" if mark == "," else "point", self._marks_in_use
        if len(others) == 1:
            if others[0][1] in own:
                self.warnings.append(
                    stopping(
                        "other_units",
                        f"{example} in the column {name!r} is read as a whole number, since other chosen "
                        f"columns have another decimal mark. If its {word} is one too, save the table "
                        "with one kind.",
                    )
                )
            return others[0]
        if not others and mark == ".":
            return _POINT
        if not others and "." not in own and self._separator == ";":
            return _COMMA
        raise InputError(
            f"The column {name!r} of {self._path} has numbers such as {example}, whose {word} may be a "
            "decimal mark or may separate thousands. Save the table with decimal points and no other marks."
        )

    @cached_property
    def _marks_in_use(self) -> list[tuple[str, str]]:
        return _proven_marks("\n".join(map(self._marked_numbers, self._used)))

    def _marked_numbers(self, name: str) -> str:
        """Returns the numbers of a column that hold a point or a comma, one on each line."""
        cells = (cell for cell in self.texts(name) if "," in cell or "." in cell)
        return "\n".join(_plain(cell) for cell in cells if cell[0] != "[" and _NUMBER_LIKE.fullmatch(cell))

    def _check_size(self, found: int, limit: int, unit: str) -> None:
        if found > limit:
            raise InputError(
                f"{self._path} has {found:,} {unit}, and the limit for CSV is {limit:,}. "
                "Save it as parquet or NPZ, or split the episode."
            )

    def _find_header(self, text: str) -> tuple[CsvHeader, int]:
        """Returns the header with the most names above numbers, and its distance in rows to the data."""
        rows, candidates = list(header_candidates(text, _ROWS_BEFORE_HEADER)), []
        for position, header in enumerate(rows):
            following = rows[position + 1 : position + 3]
            below = [row.cells for row in following if row.separator == header.separator]
            names = {cell for cell in header.cells if cell and not _NUMBER_LIKE.fullmatch(cell)}
            if names and (distance := _distance_to_numbers(header.cells, below)):
                pairs = zip(header.cells, below[distance - 1], strict=False)
                headed = sum(name in names and bool(_NUMBER_LIKE.fullmatch(cell)) for name, cell in pairs)
                candidates.append(((headed, len(names), -distance), (header, distance)))
        if not candidates:
            raise InputError(
                f"{self._path} has no row of column names with numbers below it. "
                "Add a header such as `state_0,state_1,action_0`."
            )
        return max(candidates, key=lambda candidate: candidate[0])[1]


def _distance_to_numbers(header: list[str], below: list[list[str]]) -> int | None:
    """Returns 1 if numbers follow the header at once, and 2 if a row of units lies between."""
    has_numbers = [any(map(_NUMBER_LIKE.fullmatch, cells)) for cells in below]
    if has_numbers == [False, True] and len(header) == len(below[1]) < 2 * sum(map(bool, below[0])):
        return 2
    return 1 if has_numbers[:1] == [True] else None


def _proven_marks(numbers: str) -> list[tuple[str, str]]:
    """Returns the pairs of decimal mark and thousands separator that some number proves to be in use."""
    proofs = {marks: _PROOF_OF_DECIMAL.format(*map(re.escape, marks)) for marks in (_POINT, _COMMA)}
    return [marks for marks, proof in proofs.items() if marks[0] in numbers and re.search(proof, numbers)]


def _number(cell: str, decimal: str, grouping: str) -> float:
    text = _plain(_TRUTH.get(cell.lower(), cell))
    if grouping in text and re.fullmatch(_GROUPED.format(re.escape(decimal), re.escape(grouping)), text):
        text = text.replace(grouping, "")
    if grouping in text or "_" in text:
        raise ValueError(cell)
    return float(text.replace(decimal, "."))


def _plain(number: str) -> str:
    """Replaces a typographic minus sign, and removes spaces and apostrophes between thousands."""
    if number.isascii() and " " not in number and "'" not in number:
        return number
    return re.sub(r"(?<=\d)['\s](?=\d{3}(\D|$))", "", number.replace("\u2212", "-"))


def _list_of_numbers(cell: str) -> list[float]:
    """Reads a cell as pandas writes one that holds a list or an array."""
    return [float(part) for part in re.findall(r"[^\s,\[\]]+", cell)]
