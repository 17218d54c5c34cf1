"""Implements `tasks`: a text for each episode, from the config or from a CSV file."""

import re
from collections.abc import Iterator
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.text import CsvHeader, decode, header_candidates, plain_task
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.edits.selection import Ids

_EPISODE_COLUMN = re.compile(r"(?i)episodes?([ _-]?(id|index|idx|number|name))?|id")
_TASK_COLUMN = re.compile(r"(?i)tasks?([ _-]?(text|description))?|(language[ _-]?)?instruction|prompt|text")


def texts_by_episode(settings: ReadSettings, ids: Ids) -> dict[str, str]:
    """Returns the task text of each episode that `tasks` names, and refuses two texts for one episode."""
    if isinstance(settings.tasks, str):
        entries = list(_rows(Path(settings.tasks).expanduser()))
    else:
        entries = [("tasks", episodes, text) for episodes, text in (settings.tasks or {}).items()]
    texts: dict[str, str] = {}
    for where, episodes, text in entries:
        for episode in ids.named([episodes], where):
            if texts.setdefault(episode, text) != text:
                raise InputError(
                    f"{where} gives episode {episode} the text {text!r}, and it already has "
                    f"{texts[episode]!r}. Give each episode one."
                )
    return texts


def _rows(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yields each row's place for messages, its episodes and its text."""
    if not path.is_file():
        raise InputError(
            f"tasks names the file {path}, which does not exist. Correct the path, or use `task` for one "
            "text that all episodes share."
        )
    with limits.reading(path):
        limits.check_metadata_file(path)
        text = decode(path.read_bytes())
    header, (episode, task) = _header(text, path)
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
        if not cells[episode] or not cells[task]:
            lacking = "task" if cells[episode] else "episode"
            raise InputError(f"{where} has no {lacking}. Fill in the cell, or remove the row.")
        # A spreadsheet may show whole numbers with decimals.
        yield where, re.sub(r"^([0-9]+)[.,]0+$", r"\1", cells[episode]), plain_task(cells[task])


def _header(text: str, path: Path) -> tuple[CsvHeader, list[int]]:
    """Returns the header, and the positions of its episode and task columns."""
    for header in header_candidates(text):
        columns = [
            [place for place, cell in enumerate(header.cells) if pattern.fullmatch(cell)]
            for pattern in (_EPISODE_COLUMN, _TASK_COLUMN)
        ]
        if not all(columns):
            continue
        for number, word in enumerate(("episode", "task")):
            plain = [place for place in columns[number] if header.cells[place].lower().startswith(word)]
            columns[number] = plain or columns[number]
            if len(columns[number]) > 1:
                raise InputError(f"{path} has several columns for the {word}. Rename all but one.")
        return header, [places[0] for places in columns]
    raise InputError(
        f"{path} has no header with the columns `episode` and `task`. Add the line episode,task."
    )
