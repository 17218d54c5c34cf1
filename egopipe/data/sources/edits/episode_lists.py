"""Implements `tasks` and `outcomes`: a value for each episode, from the config or from a CSV file."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from egopipe.base.errors import InputError
from egopipe.base.text import CsvHeader, decode, header_candidates, plain_task, truth_of
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.edits.selection import Ids
from egopipe.data.sources.episode import Outcome

_EPISODE_COLUMN = re.compile(r"(?i)episodes?([ _-]?(id|index|idx|number|name))?|id")
_VALUE_COLUMNS = {
    "task": re.compile(r"(?i)tasks?([ _-]?(text|description))?|(language[ _-]?)?instruction|prompt|text"),
    "success": re.compile(r"(?i)(is[ _-]?)?success(ful)?|succeeded|outcome|result"),
}

_Value = TypeVar("_Value")


def texts_by_episode(settings: ReadSettings, ids: Ids) -> dict[str, str]:
    """Returns the task text of each episode that `tasks` names, and refuses two texts for one episode."""
    if isinstance(settings.tasks, str):
        rows = _rows(settings.list_file("tasks"), "task")
        entries = [(where, episodes, plain_task(text)) for where, episodes, text in rows]
    else:
        entries = [("tasks", episodes, text) for episodes, text in (settings.tasks or {}).items()]
    return _by_episode(entries, ids, "text")


def outcomes_by_episode(settings: ReadSettings, ids: Ids) -> dict[str, Outcome]:
    """Returns the outcome of each episode that the file in `outcomes` lists."""
    if settings.outcomes is None:
        return {}
    entries: list[tuple[str, str, Outcome]] = []
    for where, episodes, word in _rows(settings.list_file("outcomes"), "success"):
        if (succeeded := truth_of(word)) is None:
            raise InputError(
                f"{where} has {word!r} as its success. Write 1 or 0, true or false, or yes or no."
            )
        entries.append((where, episodes, "succeeded" if succeeded else "failed"))
    return _by_episode(entries, ids, "outcome")


def _by_episode(entries: Iterable[tuple[str, str, _Value]], ids: Ids, what: str) -> dict[str, _Value]:
    values: dict[str, _Value] = {}
    for where, episodes, value in entries:
        for episode in ids.named([episodes], where):
            if values.setdefault(episode, value) != value:
                raise InputError(
                    f"{where} gives episode {episode} the {what} {value!r}, and it already has "
                    f"{values[episode]!r}. Give each episode one."
                )
    return values


def _rows(path: Path, column: str) -> Iterator[tuple[str, str, str]]:
    """Yields each row's place for messages, its episodes and its cell in `column`."""
    with limits.reading(path):
        limits.check_metadata_file(path)
        text = decode(path.read_bytes())
    header, (episode, value) = _header(text, path, column)
    width = max(place for place, cell in enumerate(header.cells) if cell) + 1
    rows = header.rows_below(text, path)
    if not rows:
        raise InputError(f"{path} has no rows below its header. Add one for each episode.")
    for line, cells in rows:
        where = f"Line {line} of {path}"
        if any(cells[width:]):
            raise InputError(
                f"{where} has more cells than the header. Put quotation marks around a text that holds "
                f"{header.separator!r}."
            )
        cells += [""] * width
        if not cells[episode] or not cells[value]:
            lacking = column if cells[episode] else "episode"
            raise InputError(f"{where} has no {lacking}. Fill in the cell, or remove the row.")
        # A spreadsheet may show whole numbers with decimals.
        yield where, re.sub(r"^([0-9]+)[.,]0+$", r"\1", cells[episode]), cells[value]


def _header(text: str, path: Path, column: str) -> tuple[CsvHeader, list[int]]:
    """Returns the header, and the positions of its episode column and of `column`."""
    for header in header_candidates(text):
        columns = [
            [place for place, cell in enumerate(header.cells) if pattern.fullmatch(cell)]
            for pattern in (_EPISODE_COLUMN, _VALUE_COLUMNS[column])
        ]
        if not all(columns):
            continue
        for number, word in enumerate(("episode", column)):
            plain = [place for place in columns[number] if header.cells[place].lower().startswith(word)]
            columns[number] = plain or columns[number]
            if len(columns[number]) > 1:
                raise InputError(f"{path} has several columns for the {word}. Rename all but one.")
        return header, [places[0] for places in columns]
    raise InputError(
        f"{path} has no header with the columns `episode` and `{column}`. Add the line episode,{column}."
    )
