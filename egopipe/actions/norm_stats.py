"""Read and write `norm_stats.json`, in openpi's format with extra keys that openpi ignores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError, check_format_version
from egopipe.base.files import read_json
from egopipe.config.actions import ActionSettings

FORMAT_VERSION = 1
_REMEDY = "Name a norm_stats.json that egopipe or openpi wrote."
_RECOMPUTE = "Compute statistics for these recordings and settings with `egopipe normstats`."


@dataclass(frozen=True, eq=False)
class Summary:
    """The statistics of the state or of the actions: float64 arrays of (dimension,) or (step, dimension).

    Only `mean` and `std` are in every openpi file.
    """

    mean: np.ndarray
    std: np.ndarray
    q01: np.ndarray | None = None
    q99: np.ndarray | None = None
    min: np.ndarray | None = None
    max: np.ndarray | None = None
    quantile_error: np.ndarray | None = None  # how far q01 and q99 may be off; None when they are exact
    count: int | None = None  # the number of values that were summarized
    names: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    @property
    def statistics(self) -> dict[str, np.ndarray]:
        """The statistics that are present, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def map_statistics(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a copy with `change` applied to each statistic."""
        changed: dict[str, Any] = {name: change(values) for name, values in self.statistics.items()}
        return replace(self, **changed)

    def without_padding(self, width: int) -> Self:
        """If wider than `width`, drop the zeros that pad older openpi files to 32 dimensions."""
        if self.width <= width:
            return self
        used = np.atleast_2d((self.mean != 0) | (self.std != 0)).any(axis=0)
        kept = np.flatnonzero(used).max(initial=-1) + 1
        cut = self.map_statistics(lambda values: values[..., :kept])
        return replace(cut, names=self.names and self.names[:kept])

    def to_dict(self) -> dict[str, Any]:
        stored = {"q01": None, "q99": None} | {
            name: value.tolist() for name, value in self.statistics.items()
        }
        extras = {"count": self.count, "names": self.names and list(self.names)}
        return stored | {name: value for name, value in extras.items() if value}


@dataclass(frozen=True, eq=False)
class NormStats:
    """The normalization statistics of a dataset, and the settings that they were computed with."""

    state: Summary | None
    actions: Summary
    computed_from: Mapping[str, Any] | None = None  # None in a file that egopipe did not write

    @property
    def summaries(self) -> dict[str, Summary]:
        return ({"state": self.state} if self.state else {}) | {"actions": self.actions}

    def to_dict(self) -> dict[str, Any]:
        """Return the file's content, in plain JSON types."""
        stored = {
            "format_version": FORMAT_VERSION,
            "norm_stats": {key: summary.to_dict() for key, summary in self.summaries.items()},
        }
        return stored | ({"computed_from": dict(self.computed_from)} if self.computed_from else {})

    @classmethod
    def from_dict(cls, stored: Any, file: Path | str = "the checkpoint's statistics") -> Self:
        """Validate and parse a file's content. `file` names it in error messages."""
        entries = stored.get("norm_stats") if isinstance(stored, dict) else None
        if not isinstance(entries, dict) or "actions" not in entries:
            raise InputError(f"There is no norm_stats.actions in {file}. {_REMEDY}")
        record = stored.get("computed_from")
        if record is not None or "format_version" in stored:
            check_format_version(stored.get("format_version"), FORMAT_VERSION, file)
        if record is not None and not (isinstance(record, dict) and isinstance(record.get("actions"), dict)):
            raise InputError(f"computed_from in {file} does not hold the action settings. {_RECOMPUTE}")
        state = _summary(entries["state"], f"state in {file}") if "state" in entries else None
        return cls(state, _summary(entries["actions"], f"actions in {file}"), record)

    def check_made_for(self, settings: ActionSettings, space: ActionSpace, file: Path | str) -> None:
        """Raise if the statistics have other shapes than `space`, or record other action settings."""
        if differences := self.differences_from(settings.model_dump(mode="json")):
            raise InputError(f"{file} was made for other settings: {'; '.join(differences)}. {_RECOMPUTE}")
        # openpi's files may be padded, and may have a state although the dataset has none.
        foreign = self.computed_from is None
        for key, needed in ("state", space.model_state_dim), ("actions", space.model_action_dim):
            summary = self.summaries.get(key)
            found = summary.width if summary else 0
            if summary and foreign and found > needed:
                found = summary.without_padding(needed).width if needed else 0
            if found != needed:
                raise InputError(
                    f"{file} describes {found} dimensions of the {key}, but the dataset has {needed}. "
                    f"{_RECOMPUTE}"
                )
        for key, steps in ("state", 1), ("actions", space.horizon):
            summary = self.summaries.get(key)
            if summary and summary.mean.shape[:-1] not in ((), (steps,)):
                raise InputError(
                    f"{file} describes {len(summary.mean)} steps of the {key}, but a sample has {steps}. "
                    f"{_RECOMPUTE}"
                )

    def differences_from(self, action_settings: Mapping[str, Any]) -> list[str]:
        """Describe each recorded action setting that differs from `action_settings`."""
        # A file that lacks one of these keys was computed without that setting.
        unset: dict[str, Any] = dict.fromkeys(
            ("delta_from", "wrap", "gripper_range", "extrinsics", "step_size", "urdf")
        )
        unset["relative"] = False
        recorded = unset | self.computed_from["actions"] if self.computed_from else {}
        return [
            "actions.urdf describes other arms there"
            if key == "urdf"
            else f"actions.{key} is {value or 'none'} there and {action_settings.get(key) or 'none'} here"
            for key, value in recorded.items()
            if value != action_settings.get(key)
        ]


def read_norm_stats(path: Path) -> NormStats:
    """Read and validate a `norm_stats.json` that egopipe or openpi wrote."""
    return NormStats.from_dict(read_json(Path(path), _REMEDY), path)


def read_for_comparison(path: Path) -> NormStats:
    """Read statistics for a comparison.

    This also accepts LeRobot's `meta/stats.json`, which is never used to normalize.
    """
    stored = read_json(path, _REMEDY)
    if isinstance(stored, dict) and "norm_stats" not in stored and "action" in stored:
        columns = {"state": "observation.state", "actions": "action"}
        stored = {"norm_stats": {key: stored[name] for key, name in columns.items() if name in stored}}
    return NormStats.from_dict(stored, path)


def _summary(stored: Any, where: str) -> Summary:
    """Validate and parse the statistics of the state or of the actions."""
    if not isinstance(stored, dict) or stored.get("mean") is None or stored.get("std") is None:
        raise InputError(f"{where} lacks a mean or a std. {_REMEDY}")
    statistics = {
        field.name: _statistic(stored[field.name], f"{field.name} of {where}")
        for field in fields(Summary)
        if field.name not in ("count", "names") and stored.get(field.name) is not None
    }
    if len({values.shape for values in statistics.values()}) > 1:
        raise InputError(f"The lists of {where} differ in length. {_REMEDY}")
    if (statistics["std"] < 0).any():
        raise InputError(f"{where} has a negative std. {_REMEDY}")
    for low, high in ("q01", "q99"), ("min", "max"):
        if (low in statistics) != (high in statistics):
            raise InputError(f"{where} has only one of {low} and {high}. {_REMEDY}")
        if low in statistics and (statistics[low] > statistics[high] + 1e-6).any():
            raise InputError(f"{where} has a {low} above its {high}. {_REMEDY}")
    count, names = stored.get("count"), stored.get("names")
    named = isinstance(names, list) and len(names) == statistics["mean"].shape[-1]
    return Summary(
        **statistics,
        count=count if isinstance(count, int) else None,
        names=tuple(map(str, names or ())) if named else None,
    )


def _statistic(stored: Any, where: str) -> np.ndarray:
    try:
        values = np.array(stored, dtype=np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{where} is not a list of numbers. {_REMEDY}") from error
    if values.ndim not in (1, 2) or not values.size or not np.isfinite(values).all():
        raise InputError(f"{where} is not a list of finite numbers. {_REMEDY}")
    return values
