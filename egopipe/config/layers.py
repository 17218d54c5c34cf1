"""Config layers, such as files and `--set` flags, and the rules by which they merge."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.config.models import BUILT_IN, model_class
from egopipe.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml
from egopipe.layout import packaged_project

PROJECT_CONFIG = Path("config/config.yaml")

# These keys of a run are replaced, not merged. Otherwise it would train on datasets that the later layer
# does not name.
_REPLACED_WHOLE = ("datasets", "norm_stats")


@dataclass(frozen=True)
class Layer:
    """Settings from one source, as plain data."""

    origin: str  # for messages
    values: dict[str, Any]
    sets_one_key: tuple[str, ...] = ()

    def mentions(self, keys: Sequence[str]) -> bool:
        """Return whether the layer has a value at this path of keys."""
        node: Any = self.values
        for key in keys:
            if not isinstance(node, dict) or key not in node:
                return False
            node = node[key]
        return True


def file_layer(path: Path) -> Layer:
    """Read a YAML file as a layer."""
    try:
        values = read_yaml(path)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{path} is not a config. It should have the headings `datasets:` and `runs:`.")
    return Layer(str(path), values or {})


def with_default(layers: Sequence[Layer]) -> list[Layer]:
    """Put the default config beneath these layers, unless one of them is a complete config."""
    if any(_is_complete(layer.values) for layer in layers):
        return list(layers)
    default = PROJECT_CONFIG if PROJECT_CONFIG.exists() else packaged_project() / PROJECT_CONFIG
    return [file_layer(default), *layers]


def enclosing_project(layers: Sequence[Layer]) -> Path | None:
    """Find the project above the working folder. Returns None if there is a complete config already."""
    if PROJECT_CONFIG.exists() or any(_is_complete(layer.values) for layer in layers):
        return None
    return next((folder for folder in Path.cwd().parents if _is_project(folder)), None)


def _is_project(folder: Path) -> bool:
    """Return whether the folder has an egopipe config. Other programs have a config/config.yaml too."""
    try:
        text = (
            (folder / PROJECT_CONFIG).read_bytes().replace(b"\0", b"")
        )  # so that the search also works on UTF-16
    except OSError:
        return False
    return bool(re.search(rb"\b(datasets|runs)\W*:", text) and re.search(rb"\b(source|model)\W*:", text))


def _is_complete(values: dict[str, Any]) -> bool:
    """Return whether the settings have runs, and need nothing from another file to train them."""
    try:
        return (
            bool(values["runs"])
            and all("source" in dataset for dataset in values["datasets"].values())
            and all(
                "name" in run["model"] and _names(run["datasets"]) <= values["datasets"].keys()
                for run in values["runs"].values()
            )
        )
    except (KeyError, TypeError, AttributeError):
        return False


def _names(mix: Any) -> set[str]:
    return {mix} if isinstance(mix, str) else set(mix)


def key_layer(origin: str, keys: Sequence[str], value: Any) -> Layer:
    """Make a layer that sets the one value at this path of keys."""
    if len(keys) > MAX_DEPTH:
        raise InputError(
            f"{origin}: a key has over {MAX_DEPTH} parts, and no setting lies that deep. Correct it."
        )
    for key in reversed(keys):
        value = {key: value}
    return Layer(origin, value, tuple(keys))


def assignment_layer(assignment: str) -> Layer:
    """Make a layer from `dotted.key=value`, with the value read as YAML."""
    dotted, equals, text = assignment.partition("=")
    keys = dotted.strip().split(".")
    origin = f"--set {assignment if len(assignment) <= 120 else assignment[:120] + '...'}"
    if not equals or not all(keys):
        raise InputError(f"{origin}: write it as dotted.key=value, such as runs.pi05.train.lr=3e-4.")
    return key_layer(origin, keys, parse_yaml(text, origin))


def merged(layers: Iterable[Layer]) -> dict[str, Any]:
    """Merge layers, with later ones winning. Mappings merge key by key, and anything else is replaced."""
    values: dict[str, Any] = {}
    for layer in layers:
        values = _merge(values, layer.values, (), len(layer.sets_one_key))
    return values


def _merge(lower: Any, upper: Any, keys: tuple[str, ...], target_depth: int) -> Any:
    """Merge the values that two layers have at `keys`.

    `target_depth` is the length of the key that the upper layer sets, or 0 if it is a whole file.
    """
    is_one_value = len(keys) == 3 and keys[0] == "runs" and keys[2] in _REPLACED_WHOLE
    if is_one_value and keys[2] == "datasets" and isinstance(lower, str | list):
        lower = dict.fromkeys(map(str, [lower] if isinstance(lower, str) else lower), 1.0)
    if not isinstance(lower, dict) or (is_one_value and target_depth <= 3):
        return upper
    if upper is None:  # an empty heading
        return lower
    if not isinstance(upper, dict):
        return upper
    if len(keys) == 3 and keys[0] == "runs" and keys[2] == "model":
        lower = _carried_over(lower, upper)
    return lower | {
        key: _merge(lower.get(key), item, (*keys, key), target_depth) for key, item in upper.items()
    }


def _carried_over(model: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """Return a `model` section without the keys that the model named in `change` does not have."""
    names = model.get("name"), change.get("name", model.get("name"))
    is_built_in = all(isinstance(name, str) and name in BUILT_IN for name in names)
    return model_class(str(names[1])).carried_over(model, change) if is_built_in else model
