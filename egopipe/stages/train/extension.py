"""Resume from another training's checkpoint, wherever the result equals training from step 0.

The step number decides the batch, so two trainings that differ only in their schedule are the same for as
long as their rates are.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.files import copy
from egopipe.config.base import without_limits
from egopipe.config.training import TrainSettings
from egopipe.layout import CHECKPOINTS, EXTENSION, METRICS
from egopipe.plan.artifacts import Recipe, flatten
from egopipe.plan.steps import Build
from egopipe.stages.train.catalog import Training, trainings_of
from egopipe.stages.train.snapshots import inherit_snapshots
from egopipe.training.checkpoints import is_intact
from egopipe.training.saved_steps import checkpoint_path, link_checkpoint, saved_steps
from egopipe.training.schedule import SCHEDULE_KEYS, have_same_rates, rate_after_extension

Relative = tuple[Training, TrainSettings]


def resume_from_a_relative(
    run: str, settings: TrainSettings, build: Build, other_folders: Sequence[Path]
) -> Training | None:
    """Link the latest checkpoint that fits into the work folder, and return the training that wrote it.

    A relative is a training that differs from this one only in its schedule.
    """
    relatives = [] if build.forced else list(_relatives(build, other_folders))
    own_step = max(saved_steps(build.work / CHECKPOINTS), default=0)
    saved = [
        (step, checkpoint_path(training.work / name, step), training, theirs)
        for training, theirs in relatives
        for name in (EXTENSION, CHECKPOINTS)
        for step in saved_steps(training.work / name)
        if own_step < step < settings.steps
        and (training.work / METRICS).exists()
        and training.state != "running"
    ]
    found = None
    for step, checkpoint, training, theirs in sorted(saved, key=lambda each: each[0], reverse=True):
        if have_same_rates(settings, theirs, step) and is_intact(checkpoint):
            copy(training.work / METRICS, build.work / METRICS)
            inherit_snapshots(training.work, build.work, step)
            link_checkpoint(checkpoint, build.work / CHECKPOINTS)
            console.notice(
                f"train {run}: the first {step:,} steps are those of {training.work}, so it resumes from "
                "there, with that optimizer and data order."
            )
            found = training
            break
    if settings.extends:
        console.notice(rate_after_extension(settings))
    if not (found or own_step or build.forced):
        _explain_a_fresh_start(run, settings, relatives)
    return found


def _relatives(build: Build, other_folders: Sequence[Path]) -> Iterator[Relative]:
    own_folder, wanted = build.work.parent.parent, _without_schedule(build.recipe)
    for folder in (own_folder, *other_folders):
        for training in trainings_of(folder):
            if (recipe := training.recipe) and _without_schedule(recipe) == wanted:
                is_itself = folder == own_folder and recipe.fingerprint == build.fingerprint
                if not is_itself:
                    with without_limits():
                        theirs = TrainSettings.model_validate(recipe.settings["train"])
                    yield training, theirs


def _without_schedule(recipe: Recipe) -> list[Any]:
    """Return the recipe without the schedule's keys, to compare trainings by."""
    schedule = {f"train.{key}" for key in SCHEDULE_KEYS}
    settings = {key: value for key, value in flatten(recipe.settings).items() if key not in schedule}
    return [recipe.version, settings, recipe.inputs]


def _explain_a_fresh_start(run: str, settings: TrainSettings, relatives: Sequence[Relative]) -> None:
    shorter = [each for each in relatives if each[0].receipt and each[1].steps < settings.steps]
    if not shorter:
        if settings.extends:
            console.notice(
                f"No training of {settings.extends[-1]:,} steps is there to resume from, so it starts from "
                "step 0."
            )
        return
    training, theirs = max(shorter, key=lambda each: each[1].steps)
    opening = f"train {run} starts from step 0, although {training.work} took {theirs.steps:,} steps"
    extended = settings.model_copy(update={"extends": (*theirs.extends, theirs.steps)})
    can_extend = settings.schedule == theirs.schedule == "cosine" and settings.decay_steps is None
    kept = training.work / EXTENSION
    if not any(is_intact(checkpoint_path(kept, step)) for step in saved_steps(kept)):
        console.notice(f"{opening}: that one kept no checkpoint to resume from, or a damaged one.")
    elif can_extend and have_same_rates(extended, theirs, theirs.steps):
        console.warn(
            f"{opening}: a longer cosine has other rates from the start. To resume from that one, stop and "
            f"set train.extends to {list(extended.extends)}. {rate_after_extension(extended)}"
        )
    else:
        console.notice(f"{opening}: their schedules diverge before its checkpoint.")
