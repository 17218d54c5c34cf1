"""Reads an EgoVerse episode's metadata: its `embodiment`, and the annotated spans that give its tasks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.extrinsics import SIDES
from egopipe.data.sources.episode import Table
from egopipe.data.sources.formats.choosing import with_frame_tasks
from egopipe.data.sources.io.arrays import StoredArray, check_rows

_PEOPLE = ("human", "aria", "mecka", "scale")
_ROBOTS = ("eva", "eve", "dexmate", "yam")


def _embodiment(attributes: Mapping[str, Any]) -> str:
    """Returns a name such as `eva_left_arm`. A numeric id is ignored, since the ids were reassigned."""
    name = attributes.get("embodiment")
    return name.lower() if isinstance(name, str) else ""


def is_robot_episode(attributes: Mapping[str, Any]) -> bool | None:
    """Returns whether a robot recorded the episode, or None if its embodiment is missing or unknown."""
    kind = _embodiment(attributes).partition("_")[0]
    if kind in _ROBOTS:
        return True
    return False if kind in _PEOPLE else None


def sides_of(attributes: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the sides that the episode uses: one for a single arm, and otherwise both."""
    return tuple(side for side in SIDES if _embodiment(attributes).endswith(f"_{side}_arm")) or SIDES


class Span(NamedTuple):
    text: str
    start: int
    end: int


def follows_the_specification(attributes: Mapping[str, Any]) -> bool:
    """Returns whether a newer writer made the episode. Its spans then exclude `end_idx`."""
    return "intrinsics" in attributes or "schema_version" in attributes


def read_spans(annotations: StoredArray) -> list[Span]:
    """Parses the array of annotations, in which each row is a JSON object."""
    rows = range(annotations.info.shape[0])
    if not rows:  # which zarr cannot always open
        return []
    check_rows(annotations.info, rows)
    entries = [entry for block in annotations.read(rows) for entry in block.tolist() if entry]
    try:
        spans = [json.loads(entry) for entry in entries]
        return [
            Span(str(each["text"]), max(0, int(each["start_idx"])), int(each["end_idx"])) for each in spans
        ]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{annotations.info} is not JSON with text, start_idx and end_idx: {error!r}. "
            "Correct or remove the annotations."
        ) from error


def with_spans(table: Table, spans: Sequence[Span], attributes: Mapping[str, Any]) -> Table:
    """Returns the table with a task for each frame: that of the first span over it, else the episode's."""
    includes_end = not follows_the_specification(attributes) and _ends_are_included(spans, table.length)
    texts = np.full(table.length, table.tasks[0] if table.tasks else "", object)
    for text, start, end in reversed(spans):
        texts[start : max(start, end + includes_end)] = text
    return with_frame_tasks(table, texts.tolist())


def _ends_are_included(spans: Sequence[Span], length: int) -> bool:
    """Guesses whether spans include `end_idx`, from how many end one frame before the next one starts."""
    borders = {length, *(span.start for span in spans)}
    meeting = sum(end >= length or (start < end and end in borders) for _, start, end in spans)
    one_short = sum(start == end or end + 1 in borders for _, start, end in spans)
    return one_short > meeting
