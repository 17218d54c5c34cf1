"""Append to `trials.csv`, which `egopipe abtest --rollouts` reads."""

import codecs
import csv
from collections.abc import Mapping
from pathlib import Path

from egopipe_client.errors import ClientError

_COLUMNS = ("episode", "arm", "success", "ticks", "held_ticks", "takeovers", "model")
_WIDE = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class TrialsFile:
    """A trials file, which a spreadsheet may have saved since the last trial.

    New rows follow the file's encoding, separator and column order. Existing rows are left alone.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        content = path.read_bytes() if path.exists() else b""
        # Header and rows are ASCII, which is the same in UTF-8 and in the code pages of Windows.
        self._encoding = _WIDE.get(content[:2], "utf-8")
        self._text = content.decode(self._encoding, "replace").lstrip("\ufeff")
        self._separator, self._columns = self._header() if self._text.strip() else (",", list(_COLUMNS))

    def add(self, trial: Mapping[str, object]) -> None:
        """Append one trial, and write the header first if the file is empty."""
        row = self._separator.join(str(trial.get(column, "")) for column in self._columns)
        lines = [row] if self._text.strip() else [",".join(_COLUMNS), row]
        opening = "\n" if self._text[-1:] not in "\r\n" else ""
        with self._path.open(
            "a", encoding=self._encoding, newline="\r\n" if "\r" in self._text else "\n"
        ) as file:
            file.write(opening + "\n".join(lines) + "\n")

    def _header(self) -> tuple[str, list[str]]:
        """Find the header row, and return its separator and column names."""
        for line in self._text.lower().replace("\0", " ").splitlines():
            for separator in ",;\t|":
                cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
                if {"arm", "success"} <= set(columns := [cell.strip() for cell in cells]):
                    return separator, columns
        raise ClientError(
            f"{self._path} has no header with the columns `arm` and `success`, so no trial can be added. "
            "Save it as CSV with those, or rename it, to start a new one."
        )
