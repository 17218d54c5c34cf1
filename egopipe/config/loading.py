"""From layers of settings to a checked `Config`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import write_text
from egopipe.base.hashes import fingerprint
from egopipe.config.base import UnknownKey
from egopipe.config.layers import Layer, assignment_layer, file_layer, merged, with_default
from egopipe.config.registry import registered_layers
from egopipe.config.schema import Config
from egopipe.layout import Layout


@dataclass(frozen=True)
class LoadedConfig:
    config: Config
    layout: Layout
    layers: tuple[Layer, ...]
    file_layers: tuple[Layer, ...]

    @cached_property
    def values(self) -> dict[str, Any]:
        """The settings as written, merged: loading these alone gives the same config."""
        return merged(self.layers)

    def snapshot(self) -> Path:
        """A file with these settings for a child process, which later edits to the config cannot reach."""
        path = self.layout.cache / "configs" / f"{fingerprint(self.values)}.json"
        if not path.exists():
            write_text(path, json.dumps(self.values, ensure_ascii=False))
        return path


def load_config(
    files: Sequence[Path | Layer] = (), assignments: Sequence[str] = (), overrides: Sequence[Layer] = ()
) -> LoadedConfig:
    """Later ones win: datasets added with `--source`, files, `--set` assignments, and `overrides`."""
    from_files = tuple(
        with_default([each if isinstance(each, Layer) else file_layer(each) for each in files])
    )
    given = [*from_files, *map(assignment_layer, assignments)]
    results = merged([*given, *overrides]).get("results") or Config.model_fields["results"].default
    layout = Layout(Path(str(results)).expanduser())
    layers = (*registered_layers(layout, merged(given)), *given, *overrides)
    return LoadedConfig(validated(layers), layout, layers, from_files)


def validated(layers: Sequence[Layer]) -> Config:
    values = merged(layers)
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        messages = dict.fromkeys(_explain(fault, layers, values) for fault in error.errors())
        raise InputError("\n".join(messages)) from None


def _explain(fault: ErrorDetails, layers: Sequence[Layer], values: dict[str, Any]) -> str:
    keys = [str(key) for key in fault["loc"]]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        keys.append(cause.key)

    if cause is not None:
        problem = str(cause)
    elif fault["type"] == "missing":
        problem = f"it is missing. {_missing_hint(keys, values)}"
    elif fault["type"] in ("model_type", "dict_type", "model_attributes_type"):
        problem = f"it should hold `key: value` pairs, and is {fault['input']!r}"
    else:
        problem = f"{fault['msg'].replace('Input', 'it', 1)}, not {fault['input']!r}"
    problem = problem.strip()
    ending = "" if problem.endswith((".", "?")) else "."
    return ": ".join(filter(None, [_origin(keys, layers), ".".join(keys), problem])) + ending


def _missing_hint(keys: list[str], values: dict[str, Any]) -> str:
    """An entry that lacks a required key is often an override of another whose name is misspelt."""
    if len(keys) == 3:
        group, name, required = keys
        if others := [
            other for other, entry in values[group].items() if isinstance(entry, dict) and required in entry
        ]:
            return f"Add it, or check the name {name!r}. {suggest(name, others)}"
    return "Add it."


def _origin(keys: list[str], layers: Sequence[Layer]) -> str:
    """The layer with the last word on these keys, or else on the nearest heading above them."""
    for depth in range(len(keys), -1, -1):
        for layer in reversed(layers):
            if layer.mentions(keys[:depth]):
                return layer.origin
    return ""
