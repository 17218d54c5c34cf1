"""Merges layers of settings into a validated `Config`, and explains what is wrong with an invalid one."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import write_text
from egopipe.base.hashes import fingerprint
from egopipe.config.base import Section, UnknownKey
from egopipe.config.datasets import DatasetConfig
from egopipe.config.layers import PROJECT_CONFIG, Layer, assignment_layer, file_layer, merged, with_default
from egopipe.config.registry import registered_layers
from egopipe.config.runs import RunConfig
from egopipe.config.schema import AbTestConfig, Config, SweepConfig
from egopipe.config.yaml_text import brief
from egopipe.layout import Layout

_Section = TypeVar("_Section", bound=Section)

_ERRORS_SHOWN = 10
_SNAKEFILES = (Path("Snakefile"), Path("workflow/Snakefile"))
_CONFIGFILE_LINE = re.compile(rb"""^configfile:\s*(["'])(.+?)\1""", re.MULTILINE)
# What YAML refuses or folds unless it is escaped. Escaping all would split characters into surrogate pairs.
_NOT_PLAIN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\ud800-\udfff]")
_ENTRIES: dict[str, type[Section]] = {
    "runs": RunConfig,
    "datasets": DatasetConfig,
    "abtests": AbTestConfig,
    "sweeps": SweepConfig,
}


@dataclass(frozen=True)
class LoadedConfig:
    """A validated config, with its results folder and the layers that it came from."""

    config: Config
    layout: Layout
    layers: tuple[Layer, ...]
    file_layers: tuple[Layer, ...]

    @cached_property
    def values(self) -> dict[str, Any]:
        """The merged settings as they were written. Loading these alone gives the same config."""
        return merged(self.layers)

    def snapshot(self) -> Path:
        """Write these settings to a file for a child process, and return its path.

        Later edits to the user's config then cannot affect a running job.
        """
        path = self.layout.cache / "configs" / f"{fingerprint(self.values)}.json"
        if not path.exists():
            text = json.dumps(self.values, ensure_ascii=False)
            write_text(path, _NOT_PLAIN_YAML.sub(lambda found: json.dumps(found[0])[1:-1], text))
        return path


def is_snapshot(file: Path) -> bool:
    """Return whether `LoadedConfig.snapshot` wrote this file."""
    return file.parts[-3:-1] == (".cache", "configs")


def snakefile_layers(files: Iterable[Path] | None = None) -> list[Layer]:
    """Read egopipe's sections of the files on a Snakefile's `configfile:` lines.

    Without `files`, they are those that the project's Snakefile names in plain quotes.
    """
    if files is None:
        text = next((file.read_bytes() for file in _SNAKEFILES if file.is_file()), b"")
        named = _CONFIGFILE_LINE.findall(text) if b"pipeline.smk" in text or b"egopipe" in text else ()
        files = filter(Path.exists, (Path(os.fsdecode(name)) for _, name in named))
    # The default config stays the default, which a whole config replaces.
    layers = (file_layer(file) for file in files if file.resolve() != PROJECT_CONFIG.resolve())
    return [
        Layer(each.origin, {key: value for key, value in each.values.items() if key in Config.model_fields})
        for each in layers
    ]


def load_config(
    files: Sequence[Path | Layer] = (),
    assignments: Sequence[str] = (),
    overrides: Sequence[Layer] = (),
    run: str | None = None,
    dataset: str | None = None,
) -> LoadedConfig:
    """Load the config. Later sources win: registered datasets, `files`, `assignments`, then `overrides`.

    An assignment may begin with a key of the `run` or the `dataset`, as `train.steps=5` does.
    """
    from_files = tuple(
        with_default([each if isinstance(each, Layer) else file_layer(each) for each in files])
    )
    given = [*from_files, *(_placed(assignment_layer(each), run, dataset) for each in assignments)]
    results = merged([*given, *overrides]).get("results") or Config.model_fields["results"].default
    layout = Layout(Path(str(results)).expanduser())
    layers = (*registered_layers(layout, merged(given)), *given, *overrides)
    return LoadedConfig(validated(layers), layout, layers, from_files)


def _placed(layer: Layer, run: str | None, dataset: str | None) -> Layer:
    """Move an assignment under the run or the dataset, if its first key is theirs and not the config's."""
    first = layer.sets_one_key[0]
    for group, name in ("runs", run), ("datasets", dataset):
        if name is not None and first not in Config.model_fields and first in _ENTRIES[group].model_fields:
            return Layer(layer.origin, {group: {name: layer.values}}, (group, name, *layer.sets_one_key))
    return layer


def validated(layers: Sequence[Layer]) -> Config:
    return validated_as(Config, layers)


def validated_as(section: type[_Section], layers: Sequence[Layer]) -> _Section:
    """Merge the layers and validate them as `section`. Raises an `InputError` with a line for each error."""
    values = merged(layers)
    try:
        return section.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
        messages = list(dict.fromkeys(_explain(fault, layers, values) for fault in faults[:_ERRORS_SHOWN]))
        if len(faults) > _ERRORS_SHOWN:
            messages.append(f"The config has {len(faults) - _ERRORS_SHOWN:,} more faults.")
        raise InputError("\n".join(messages)) from None


def _explain(fault: ErrorDetails, layers: Sequence[Layer], values: dict[str, Any]) -> str:
    """Describe one validation error, with the file or flag and the key that caused it."""
    keys = [str(key) for key in fault["loc"]]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        keys.append(cause.key)

    if isinstance(cause, UnknownKey) and (meant := _completions(keys, values)):
        problem = f"there is no such setting. Did you mean {' or '.join(map(repr, meant[:4]))}?"
    elif cause is not None:
        problem = str(cause)
    elif fault["type"] == "missing":
        problem = f"it is missing. {_missing_hint(keys, values)}"
    elif fault["type"] in ("model_type", "dict_type", "model_attributes_type"):
        problem = f"it should hold `key: value` pairs, and is {brief(fault['input'])}"
    else:
        problem = f"{fault['msg'].replace('Input', 'it', 1)}, not {brief(fault['input'])}"
    problem = problem.strip()
    ending = "" if problem.endswith((".", "?")) else "."
    return ": ".join(filter(None, [_origin(keys, layers), ".".join(keys), problem])) + ending


def _completions(keys: list[str], values: dict[str, Any]) -> list[str]:
    """Return the full keys that a partial one may mean, such as `runs.NAME.train.lr` for `train.lr`."""
    if len(keys) == 1:
        first, below = keys[0], values[keys[0]]
    elif len(keys) == 3 and keys[0] in _ENTRIES and keys[1] in _ENTRIES[keys[0]].model_fields:
        first, below = keys[1], values[keys[0]][keys[1]]  # as in runs.train.lr
    else:
        return []
    rest = ""
    while isinstance(below, dict) and len(below) == 1:
        ((key, below),) = below.items()
        rest += f".{key}"
    meant = []
    for group, section in _ENTRIES.items():
        names = values[group] if isinstance(values.get(group), dict) else {}
        if place := section.dotted_name(first):
            meant += [f"{group}.{name}.{place}{rest}" for name in names if name != first]
        elif first in names:
            meant.append(f"{group}.{first}{rest}")
    return meant


def _missing_hint(keys: list[str], values: dict[str, Any]) -> str:
    """Return the remedy for a missing key. The entry is often an override whose name is misspelt."""
    if len(keys) == 3:
        group, name, required = keys
        if others := [
            other for other, entry in values[group].items() if isinstance(entry, dict) and required in entry
        ]:
            return f"Add it, or check the name {name!r}. {suggest(name, others)}"
    return "Add it."


def _origin(keys: list[str], layers: Sequence[Layer]) -> str:
    """Return the origin of the last layer that sets these keys, or else their nearest heading."""
    for depth in range(len(keys), -1, -1):
        for layer in reversed(layers):
            if layer.mentions(keys[:depth]):
                return layer.origin
    return ""
