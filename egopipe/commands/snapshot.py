"""`egopipe snapshot`: write a model file from the last checkpoint of an unfinished training."""

from dataclasses import replace
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.text import counted
from egopipe.layout import CHECKPOINTS, MODEL, SNAPSHOTS
from egopipe.plan.dag import Dag
from egopipe.plan.steps import ensure_needs
from egopipe.stages.train.catalog import Training, training_at, trainings_of
from egopipe.stages.train.snapshots import linked_training, snapshot_path
from egopipe.training.saved_steps import checkpoint_path, saved_steps


def snapshot(dag: Dag, run: str) -> Path:
    """Write a model file from the run's newest intact checkpoint, and return its path."""
    training = _unfinished(dag, run)
    ensure_needs(dag.step("train", run))

    from egopipe.policy.model_file import ModelFile
    from egopipe.stages.train.joint_order import in_the_order_of_the_start, matches_by_name
    from egopipe.stages.train.origin import at_step, origin
    from egopipe.stages.train.run import settings_to_train, training_sets
    from egopipe.stages.train.saving import write_snapshot
    from egopipe.training.checkpoints import is_intact, read_weights
    from egopipe.training.datasets import bodies
    from egopipe.training.initial_model import fetch_assets

    folder = training.work / CHECKPOINTS
    step = next((n for n in reversed(saved_steps(folder)) if is_intact(checkpoint_path(folder, n))), None)
    if step is None:
        raise InputError(f"No checkpoint in {folder} is intact. Train further, and try again.")
    weights, ema = (read_weights(checkpoint_path(folder, step), part) for part in ("model", "ema"))
    settings, sets = settings_to_train(dag, run), training_sets(dag, run)
    if matches_by_name(training.processes):
        sets = in_the_order_of_the_start(dag, run, sets)
    made = at_step(origin(dag, run, dag.step("train", run).recipe, sets), step, training.processes)
    model = ModelFile(settings, bodies(sets), weights, ema, fetch_assets(settings, sets), made)
    try:
        built = model.model()
    except RuntimeError:  # a running training deletes its older checkpoints
        raise InputError(
            f"{checkpoint_path(folder, step)} went away just now. Run the command again."
        ) from None
    write_snapshot(training.work, step, replace(model, assets=built.assets()))
    path = snapshot_path(training.work, step)
    return (
        training.folder / SNAPSHOTS / path.name if linked_training(training.folder) == training.work else path
    )


def _unfinished(dag: Dag, run: str) -> Training:
    """Return the run's unfinished training, or raise if it has no checkpoint."""
    step = dag.step("train", run)
    training = training_at(step.artifact.work_folder(step.recipe)) if step.artifact.has_begun() else None
    if training and saved_steps(training.work / CHECKPOINTS):
        return training
    if step.finished():
        raise InputError(f"{run} is finished, and `egopipe train --run {run}` names its {MODEL}.")
    others = [each for each in trainings_of(step.artifact.folder) if not each.receipt and each.step]
    hint = (
        f"`egopipe runs --run {run}` shows the settings of {counted(len(others), 'other')}. "
        "Give those with --set."
        if others
        else "The first is written after train.save_every steps, or when training is stopped."
    )
    raise InputError(f"No training of {run} with these settings has a checkpoint. {hint}")
