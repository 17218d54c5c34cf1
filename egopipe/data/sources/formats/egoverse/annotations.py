"""EgoVerse's annotations: spans of frames, each with a text that becomes their task."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.sources.episode import Table
from egopipe.data.sources.formats.choosing import with_frame_tasks
from egopipe.data.sources.io.arrays import StoredArray, check_rows


class Span(NamedTuple):
    text: str
    start: int
    end: int


def follows_the_specification(attributes: Mapping[str, Any]) -> bool:
    """Only later writers add these attributes, and their spans leave out `end_idx`."""
    return "intrinsics" in attributes or "schema_version" in attributes


def read_spans(annotations: StoredArray) -> list[Span]:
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
    """The first span that covers a frame gives its task; where none does, the episode's task holds."""
    includes_end = not follows_the_specification(attributes) and _ends_are_included(spans, table.length)
    texts = np.full(table.length, table.tasks[0] if table.tasks else "", object)
    for text, start, end in reversed(spans):
        texts[start : max(start, end + includes_end)] = text
    return with_frame_tasks(table, texts.tolist())


def _ends_are_included(spans: Sequence[Span], length: int) -> bool:
    """Older writers end a span one frame before the next span begins, or before the episode ends."""
    borders = {length, *(span.start for span in spans)}
    meeting = sum(end >= length or (start < end and end in borders) for _, start, end in spans)
    one_short = sum(start == end or end + 1 in borders for _, start, end in spans)
    return one_short > meeting
