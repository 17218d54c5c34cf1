"""Steps: deciding whether one is stale, and building it. A step is one stage for one dataset or run."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import read_json, writing
from egopipe.base.hashes import FileDigests
from egopipe.plan.artifacts import Artifact, Receipt, Recipe, flatten
from egopipe.plan.legacy import unshare

PENDING = "pending"  # stands for the hash of an input that is not built yet
# The steps to compute again, as in "train pi05,evaluate pi05". Snakemake and parent processes set it.
FORCE_VARIABLE = "EGOPIPE_FORCE"


def nothing() -> None:
    """Do nothing. It is the default of a step's hooks."""


@dataclass(eq=False)
class Step:
    """A node of the DAG: what it depends on, how it is built, and its optional hooks."""

    name: str
    artifact: Artifact
    make_recipe: Callable[[FileDigests], Recipe]
    """Returns the recipe. It hashes any user's file with its argument, so `ensure` notices later changes."""
    build: Callable[["Build"], Mapping[str, Any] | None]
    """Writes the outputs into the work folder, and returns the facts for the receipt."""
    needs: Sequence["Step"] = ()
    prepare: Callable[[], None] = nothing
    """Runs before the needs are built, to fail early or to build some of them in other processes."""
    when_current: Callable[[], None] = nothing
    """Runs whenever the step is found or made current."""
    when_busy: Callable[[], None] | None = None
    """Runs if another process is building the step. It may raise; otherwise this process waits."""
    damage: Callable[[], str | None] = nothing
    """Describes damage to files that the receipt does not list, such as a store's episodes, or is None."""
    when_forced: Callable[[], None] = nothing
    """Runs before a forced build. It may raise to refuse that."""
    before_publishing: Callable[[Receipt], None] = lambda receipt: None
    """Runs under the lock, while the published outputs are still the earlier ones."""
    when_published: Callable[[], None] = nothing
    """Runs after its outputs have replaced the earlier ones."""
    same_inputs: Callable[[Recipe], Collection[str]] = lambda earlier: ()
    """Names the inputs whose hash differs from an earlier recipe's only because the settings do."""
    forced: bool = False
    receipt: Receipt | None = field(default=None, init=False)
    """Set by `ensure`. From then on this process reads that result, whatever others publish."""
    _planned: tuple[Recipe, FileDigests] | None = field(default=None, init=False)

    @property
    def label(self) -> str:
        return f"{self.artifact.stage} {self.name}"

    @property
    def recipe(self) -> Recipe:
        """The step's recipe. It is computed on first use, since it may have to hash a large source."""
        return self._plan()[0]

    @property
    def is_planned(self) -> bool:
        """Whether the recipe is computed already."""
        return self._planned is not None

    def is_current(self) -> bool:
        return bool(self.artifact.published() and self.artifact.current(self.recipe)) and not self.damage()

    def finished(self) -> Receipt | None:
        """Return the receipt of this step's result if it is published or in the history, or else None."""
        if self.receipt or not self.artifact.has_begun():
            return self.receipt
        return self.artifact.current(self.recipe) or self.artifact.finished(self.recipe)

    def output_digest(self, name: str | None = None) -> str:
        """Return the hash of an output, by default the main one, for the recipe of a step that reads it."""
        receipt = self.finished()
        return receipt.outputs[name or self.artifact.outputs[0]] if receipt else PENDING

    def output(self, name: str) -> Path:
        """Return an output's path in the history, where it never changes, for a step that needs this one."""
        assert self.receipt, f"{self.label} is read by a step that does not list it in its needs"
        return self.artifact.history(self.receipt.recipe) / name

    def result(self) -> Any:
        """Read the main output as JSON, once the step is built."""
        return read_json(self.output(self.artifact.outputs[0]), "Run the command again.")

    def reasons(self) -> list[str]:
        """List the reasons why the step is stale. The list is empty if it is current."""
        published = self.artifact.published()
        if published is None:
            return ["not built yet"]
        if published.recipe.fingerprint == self.recipe.fingerprint:
            damaged = self.artifact.damaged(published, self.artifact.folder)
            reasons = [f"{path.name} is {'altered' if path.exists() else 'missing'}" for path in damaged]
            if not reasons and not self.artifact.current(self.recipe):
                return ["a forced result is finished and not yet published"]
            if not reasons and (damage := self.damage()):
                return [damage]
            return reasons
        reasons = self.changes_since(published.recipe)
        if PENDING in self.recipe.inputs.values():
            reasons += [f"waits for {step.label}" for step in self.needs if not step.is_current()]
        return reasons

    def changes_since(self, earlier: Recipe) -> list[str]:
        """List the settings and inputs in which the step's recipe differs from an earlier one."""
        return _differences(earlier, self.recipe, self.same_inputs(earlier))

    def upstream(self) -> list["Step"]:
        """Return every step that this one needs, directly or through others."""
        found: dict[Step, None] = {}
        waiting = list(self.needs)
        while waiting:
            if (step := waiting.pop(0)) not in found:
                found[step] = None
                waiting += step.needs
        return list(found)

    def _plan(self) -> tuple[Recipe, FileDigests]:
        if self._planned is None:
            digests = self.artifact.digests.watching()
            self._planned = self.make_recipe(digests), digests
        return self._planned


class Build:
    """One attempt at a step, which writes the files in `outputs`.

    Those lie in the folder `work`, beside whatever an interrupted attempt left.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._inputs_checked = step, False
        self.work = step.artifact.work_folder(step.recipe)
        self.outputs = [self.work / name for name in step.artifact.outputs]
        self.recipe, self.fingerprint = step.recipe, step.recipe.fingerprint
        self.forced = step.forced

    def inputs_read(self) -> None:
        """Raise if an input has changed since it was hashed.

        `ensure` calls this before it writes the receipt. A long build calls it as soon as it has read its
        inputs, so that it saves nothing under the wrong fingerprint and loses nothing to a later edit.
        """
        if not self._inputs_checked and (changed := self._changed_input()):
            raise InputError(
                f"{changed} changed while {self._step.label} was reading it, so no result is recorded. "
                "Run the command again once it no longer changes."
            )
        self._inputs_checked = True

    def _changed_input(self) -> str | Path | None:
        step = self._step
        for need in step.needs:
            assert need.receipt
            if damaged := need.artifact.damaged(need.receipt, need.artifact.history(need.receipt.recipe)):
                return damaged[0]
        (recipe, before), now = step._plan(), step.artifact.digests.watching()
        inputs = step.make_recipe(now).inputs
        # The signatures also catch a file that was swapped and then swapped back.
        files = _differing(before.seen or {}, now.seen or {})
        return next(iter(files or _differing(recipe.inputs, inputs)), None)


def ensure(step: Step) -> Receipt:
    """Make a step current, along with all that it needs. Finished work is repeated only if it is forced."""
    if step.receipt:
        return step.receipt
    artifact = step.artifact
    with console.logged_to(artifact.log):
        ensure_needs(step)
        unshare(artifact)
        if step.forced:
            step.when_forced()
        elif damage := step.damage():
            console.notice(f"{step.label}: {damage}. Repairing it.")
        again = step.forced or damage
        if current := None if again else artifact.current(step.recipe):
            artifact.secure(receipt := current)
        else:
            with artifact.locked(step.when_busy):
                receipt = (None if again else _from_history(step)) or _build(step)
                step.before_publishing(receipt)
                artifact.publish(receipt)
    step.receipt = receipt
    step.when_current()
    if not current:
        step.when_published()
    return receipt


def ensure_and_print(step: Step, print_result: Callable[[Any], None]) -> Any:
    """Make a step current, then print its JSON result and the paths of its outputs. Return the result."""
    ensure(step)
    print_result(result := step.result())
    *others, last = map(str, step.artifact.paths)
    print(f"{', '.join(others)} and {last} are ready." if others else f"{last} is ready.")
    return result


def ensure_needs(step: Step) -> None:
    """Build what a step reads, after which its recipe is final."""
    step.prepare()
    step.prepare = nothing
    for need in step.needs:
        ensure(need)
    if step.needs:
        step._planned = None


def _from_history(step: Step) -> Receipt | None:
    if receipt := step.artifact.finished(step.recipe):
        _restore_log(step.artifact, step.artifact.history(step.recipe))
        console.notice(f"{step.label}: already computed, taken from the history.")
    return receipt


def _build(step: Step) -> Receipt:
    artifact, build = step.artifact, Build(step)
    build.work.mkdir(parents=True, exist_ok=True)
    if (unrecorded := build.work / artifact.outputs[0]).is_file():
        artifact.set_aside(unrecorded, "kept", "has no receipt")
    _restore_log(artifact, build.work)
    artifact.digests.save()
    with console.logged_to(build.work / artifact.log.name), writing(build.work):
        changes = [reason for reason in step.reasons() if not reason.endswith(" is missing")]
        cause = "; ".join(changes) or ("it is forced" if step.forced else "its output is missing or damaged")
        console.notice(f"{step.label}: {cause}, so it runs now.")
        try:
            facts = step.build(build) or {}
            build.inputs_read()
        except BaseException:
            unrecorded.unlink(missing_ok=True)  # or the next attempt would set it aside as someone's result
            raise
    return artifact.commit(step.recipe, build.work, facts)


def _restore_log(artifact: Artifact, work: Path) -> None:
    """Copy earlier lines of the log back from the history. Snakemake deletes a job's log at its start."""
    with suppress(OSError), artifact.log.open("a+b") as log:
        earlier = (work / artifact.log.name).read_bytes()
        log.seek(0)
        if earlier.partition(b"\n")[0] not in log.read():
            log.write(earlier)


def _differing(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[Any]:
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def setting_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the dotted keys that differ, each with its old and its new value."""
    before, after = flatten(old), flatten(new)
    return {key: (before.get(key), after.get(key)) for key in _differing(before, after)}


def _differences(old: Recipe, new: Recipe, same_inputs: Collection[str]) -> list[str]:
    if old.version != new.version:
        return [f"this release of egopipe changed {new.stage}"]
    changes = setting_changes(old.settings, new.settings)
    if any(key.startswith("datasets.") and None in values for key, values in changes.items()):
        # The run has other datasets. Listing all their settings too would bury that cause.
        changes = {key: values for key, values in changes.items() if not key.startswith("data.")}
    reasons = [f"{key}: {_shown(before)} -> {_shown(after)}" for key, (before, after) in changes.items()]
    for name in _differing(old.inputs, new.inputs):
        before, after = old.inputs.get(name), new.inputs.get(name)
        if after != PENDING and name not in same_inputs and (not changes or None not in (before, after)):
            reasons.append(f"{name} changed")
    return reasons


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
