"""Decode users' bytes as text, and split their CSV files into a header and rows."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from egopipe.base.errors import InputError

SEPARATORS = (";", "\t", ",", "|")  # of two that fit equally the first wins: a comma may be a decimal mark
# Regular expressions for parts of a message. A line to paste quotes users' text, which may hold backticks.
JSON_TEXT = r'"(?:[^"\\]|\\.)*"'
IN_BACKTICKS = rf'(?:{JSON_TEXT}|[^`"])+'


class CsvRow(NamedTuple):
    line: int
    cells: list[str]


class CsvHeader(NamedTuple):
    """A row of a CSV file, and the separator with which it was split."""

    separator: str
    line: int
    cells: list[str]

    def rows_below(self, text: str, path: Path) -> list[CsvRow]:
        """Return the rows under this header, and refuse a quotation mark that is never closed."""
        return [row for row in csv_rows(text, self.separator, path) if row.line > self.line]


def decode(data: bytes) -> str:
    """Decode bytes by their byte order mark, else as UTF-8 if they are valid, else as Windows-1252."""
    if not data:  # of which UnicodeDammit logs that it could not be decoded
        return ""
    from bs4.dammit import UnicodeDammit  # takes 0.1 s to import, and most commands never need it

    # Latin-1 takes the five bytes that Windows-1252 leaves out.
    encodings = ["utf-8", "windows-1252", "latin-1"]
    return UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""


def file_name_text(name: str) -> str:
    """Return a file name as text that can be stored, even if the file system holds it in Latin-1."""
    return name if name.isascii() else decode(os.fsencode(name))


def plain_task(text: str) -> str:
    """Return a task's text without the differences that pasting leaves and nobody can see."""
    if not text.isascii():
        text = re.sub("[\u00ad\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", text))
        text = "".join(" " if unicodedata.category(each) == "Zs" else each for each in text)
    return text.strip()


def truth_of(word: object) -> bool | None:
    """Return what a cell such as 1, 0.0, TRUE, no or "failed" says, or None if it is no such word."""
    text = str(word).strip().lower()
    if re.fullmatch(r"1([.,]0+)?(e[-+]?0+)?|true|y|yes|success|succeeded", text):
        return True
    return False if re.fullmatch(r"0([.,]0+)?(e[-+]?0+)?|false|n|no|fail|failed|failure", text) else None


def storable(value: Any) -> Any:
    """Escape the lone surrogates in JSON-like data. Odd file names have them, and UTF-8 cannot hold them."""
    if isinstance(value, dict):
        return {storable(key): storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(storable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


@lru_cache(1024)
def wildcard(pattern: str) -> re.Pattern[str]:
    """Compile a pattern in which only `*` is special, since names of joints and files contain brackets."""
    first, *rest = map(re.escape, pattern.split("*"))
    # Taking the earliest place for each middle piece is enough, and keeps matching linear.
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.S)


def some(entries: Iterable[str], most: int = 8) -> str:
    """Join the first `most` entries with commas, and count the rest."""
    listed = list(entries)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 step" or "1,000 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def header_candidates(text: str, most: int | None = None) -> Iterator[CsvHeader]:
    """Yield each row, or the first `most`, split by each separator in turn. The caller picks the header."""
    for separator in SEPARATORS:
        for row in islice(csv_rows(text, separator), most):
            yield CsvHeader(separator, *row)


def csv_rows(text: str, separator: str, path: Path | None = None) -> Iterator[CsvRow]:
    """Yield the rows that are not blank, with their cells stripped.

    Pass the file's `path` once the separator is certain. A quotation mark that is never closed is then an
    error, where it would otherwise swallow the rows after it.
    """
    csv.field_size_limit(2**31 - 1)  # a column that is not used may hold a whole image
    reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    file, start, line = io.StringIO(text, newline=""), 0, 1
    for cells in (rows := reader(file)):
        if path and rows.line_num > line:
            try:
                list(reader(io.StringIO(text[start : file.tell()], newline=""), strict=True))
            except csv.Error as error:
                raise InputError(
                    f"Line {line} of {path} opens a quotation mark that is not closed. Close or remove it."
                ) from error
        if any(stripped := [cell.strip() for cell in cells]):
            yield CsvRow(rows.line_num, stripped)
        start, line = file.tell(), rows.line_num + 1


def one_line(error: Exception) -> str:
    """Return another library's error message without its line breaks."""
    return " ".join(str(error).split())
