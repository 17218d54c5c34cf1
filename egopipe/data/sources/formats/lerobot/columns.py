"""Chooses the columns that make the state and the action, or their spans in GR00T's `modality.json`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from egopipe.base.errors import InputError
from egopipe.data.sources.formats.choosing import choose, dimension_names, join_columns
from egopipe.data.sources.formats.lerobot.metadata import (
    RESTORE,
    InfoFeature,
    LenientModel,
    read_object,
    validated,
)
from egopipe.data.sources.formats.vocabulary import DROID_STATE

_USUAL_NAMES = {
    "state": (
        "observation.state",
        "observation.states",
        "observations.state",
        "state",
        "states",
        "observation.qpos",
        "observations.qpos",
        "qpos",
        "observation.joint_positions",
        "observation.joint_position",
        "observation.proprio",
        "proprio",
    ),
    "action": ("action", "actions"),
}


class _ModalityEntry(LenientModel):
    original_key: str | None = None


class _Span(_ModalityEntry):
    start: int
    end: int


class Modality(LenientModel):
    """GR00T's `meta/modality.json`, which names spans of the state and action columns."""

    state: dict[str, _Span] = Field(default_factory=dict)
    action: dict[str, _Span] = Field(default_factory=dict)
    video: dict[str, _ModalityEntry] = Field(default_factory=dict)
    annotation: dict[str, _ModalityEntry] | None = None

    def task_columns(self) -> list[str]:
        """Returns the annotations that describe the task. Others hold verdicts such as "valid"."""
        return [
            entry.original_key or f"annotation.{name}"
            for name, entry in (self.annotation or {}).items()
            if re.search("task|instruction|language", name) and "valid" not in name
        ]


def read_modality(root: Path) -> Modality:
    path = root / "meta/modality.json"
    return validated(Modality, read_object(path), path) if path.exists() else Modality()


@dataclass(frozen=True)
class ColumnPart:
    """A column, or a span of one."""

    name: str
    column: str
    span: tuple[int, int] | None = None


@dataclass(frozen=True)
class VectorColumns:
    """The columns and spans that make up the state or the action."""

    parts: tuple[ColumnPart, ...]
    named_spans: tuple[ColumnPart, ...]  # all that `modality.json` describes, chosen or not
    features: Mapping[str, InfoFeature]
    _names: dict[tuple[str, int], list[str]] = field(default_factory=dict)  # by column and width

    def read(
        self, column: Callable[[str], np.ndarray], file: Path
    ) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
        """Returns the values of one episode, and the name of each dimension."""
        pieces: dict[str, np.ndarray] = {}
        names: list[str] = []
        for part in self.parts:
            values = column(part.column)
            start, end = part.span or (0, values.shape[1])
            if not 0 <= start < end <= values.shape[1]:
                raise InputError(
                    f"{part.name!r} should be dimensions {start} to {end} of the column {part.column!r}, "
                    f"which has {values.shape[1]} in {file}. {RESTORE}"
                )
            pieces[part.name] = values[:, start:end]
            if (key := (part.column, values.shape[1])) not in self._names:
                self._names[key] = self._names_in(part.column, values)
            names += self._names[key][start:end]
        return join_columns(pieces, file), tuple(names) or None

    def _names_in(self, column: str, values: np.ndarray) -> list[str]:
        """Returns a column's dimension names: from info.json, else from modality.json, else numbered."""
        declared = _flat_names(self.features[column].names) if column in self.features else []
        if len(set(declared)) == len(declared) == values.shape[1]:
            return declared
        names = list(dimension_names({column: values}) or ())
        for part in self.named_spans:
            if part.column == column and part.span and 0 <= part.span[0] < part.span[1] <= len(names):
                span = slice(*part.span)
                names[span] = dimension_names({part.name: values[:, span]}) or ()
        return names


def choose_vector(
    what: str,
    requested: Sequence[str] | None,
    columns: Sequence[str],
    modality: Modality,
    features: Mapping[str, InfoFeature],
    root: Path,
) -> VectorColumns:
    """Chooses the parts of `what`, "state" or "action", among the `columns` that hold numbers."""
    usual = _USUAL_NAMES[what]
    described: dict[str, _Span] = getattr(modality, what)
    spans = {
        name: ColumnPart(name, entry.original_key or usual[0], (entry.start, entry.end))
        for name, entry in described.items()
    }
    whole = {name: ColumnPart(name, name) for name in columns}
    if requested is not None:
        available = {**{f"{what}.{name}": part for name, part in spans.items()}, **spans, **whole}
        parts = [available[name] for name in choose(requested, available, f"{what} column", root)]
    elif any(part.column != usual[0] for part in spans.values()):
        parts = list(spans.values())
    else:
        names = _detect(usual, columns)
        if not names and what == "state" and whole.keys() >= set(DROID_STATE):
            names = list(DROID_STATE)
        parts = [whole[name] for name in names]
    return VectorColumns(tuple(parts), tuple(spans.values()), features)


def _detect(usual: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Returns the first usual name that is a column, or else the columns under the first prefix."""
    candidates = [[name] for name in usual if name in columns]
    candidates += [[column for column in columns if column.startswith(f"{name}.")] for name in usual]
    return next(filter(None, candidates), [])


def _flat_names(names: Any) -> list[str]:
    """Returns the names in a list, a list in a list, {"motors": [...]}, or a map from name to position."""
    if isinstance(names, str):
        return [names]
    if isinstance(names, dict):
        if all(isinstance(position, int) for position in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    return [name for group in names for name in _flat_names(group)] if isinstance(names, list) else []
