"""One stage for one dataset or run: whether it is stale, and why."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.plan.artifacts import Artifact, Receipt, Recipe, flatten

PENDING = "pending"  # in place of the fingerprint of an input that is yet to be made


class Step:
    def __init__(
        self,
        name: str,
        artifact: Artifact,
        recipe: Callable[[], Recipe],
        needs: Sequence["Step"] = (),
        after: Callable[[], None] | None = None,
    ) -> None:
        """The recipe is made on demand, since it may have to hash a large source."""
        self.label = f"{artifact.stage} {name}"
        self.artifact = artifact
        self.needs = needs
        self._make_recipe, self._after = recipe, after

    @cached_property
    def recipe(self) -> Recipe:
        return self._make_recipe()

    def is_current(self) -> bool:
        return self.artifact.published() is not None and self.artifact.current(self.recipe) is not None

    def finished(self) -> Receipt | None:
        """The receipt of what this step will publish, if that work is already done."""
        if self.artifact.published() is None:
            return None
        return self.artifact.current(self.recipe) or self.artifact.finished(self.recipe)

    def output(self, name: str) -> Path:
        """A finished output to read. The published one may be replaced by a process with other settings."""
        kept = self.artifact.work_folder(self.recipe) / name
        return kept if kept.exists() else self.artifact.folder / name

    def reasons(self) -> list[str]:
        """Why the step is stale; nothing if it is not."""
        published = self.artifact.published()
        if published is None:
            return ["not built yet"]
        if published.recipe.fingerprint == self.recipe.fingerprint:
            damaged = self.artifact.damaged(published, self.artifact.folder)
            return [f"{path.name} is {'altered' if path.exists() else 'missing'}" for path in damaged]
        reasons = _differences(published.recipe, self.recipe)
        if PENDING in self.recipe.inputs.values():
            reasons += [f"waits for {step.label}" for step in self.needs if not step.is_current()]
        return reasons

    def ensure(
        self,
        build: Callable[[Path], Mapping[str, Any] | None],
        *,
        rebuild: bool = False,
        when_busy: Callable[[], None] | None = None,
    ) -> Receipt:
        """Make the outputs current, saying why if that takes any work. See `Artifact.ensure`."""
        assert PENDING not in self.recipe.inputs.values(), f"the inputs of {self.label} must be built first"
        if not rebuild and not self.is_current():
            if self.artifact.finished(self.recipe):
                console.notice(f"{self.label}: already computed, taken from the history.")
            else:
                changes = [reason for reason in self.reasons() if not reason.endswith(" is missing")]
                console.notice(
                    f"{self.label}: {'; '.join(changes) or 'its output is missing'}, so it runs now."
                )
        receipt = self.artifact.ensure(self.recipe, build, rebuild=rebuild, when_busy=when_busy)
        if self._after:
            self._after()
        return receipt


def setting_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys that differ, each with both values."""
    before, after = flatten(old), flatten(new)
    keys = sorted(before.keys() | after.keys())
    return {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}


def _differences(old: Recipe, new: Recipe) -> list[str]:
    if old.version != new.version:
        return [f"this release of egopipe changed {new.stage}"]
    changes = setting_changes(old.settings, new.settings)
    if any(key.startswith("datasets.") and None in values for key, values in changes.items()):
        # Another mix: listing every setting of the datasets that came and went would bury that.
        changes = {key: values for key, values in changes.items() if not key.startswith("data.")}
    reasons = [f"{key}: {_shown(before)} -> {_shown(after)}" for key, (before, after) in changes.items()]
    for name in sorted(old.inputs.keys() | new.inputs.keys()):
        before, after = old.inputs.get(name), new.inputs.get(name)
        if after not in (before, PENDING) and (not changes or None not in (before, after)):
            reasons.append(f"{name} changed")
    return reasons


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
