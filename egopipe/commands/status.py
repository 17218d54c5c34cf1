"""`egopipe status`: list the config's steps, and say which are stale and why."""

from egopipe.base.errors import InputError
from egopipe.layout import CHECKPOINTS
from egopipe.plan.dag import Dag
from egopipe.plan.legacy import unshare
from egopipe.plan.steps import PENDING, Step
from egopipe.stages.train.catalog import training_at
from egopipe.training.saved_steps import saved_steps


def print_status(dag: Dag) -> None:
    """Print a line for each step that the config asks for."""
    print(f"Config: {' + '.join(layer.origin for layer in dag.loaded.file_layers)}")
    steps = [dag.step(stage, name) for stage, name in dag.described()]
    width = max((len(step.label) for step in steps), default=0)
    for step in steps:
        print(f"{step.label:<{width}}  {_state(step)}")
    for step in dag.all_steps():
        unshare(step.artifact)


def _state(step: Step) -> str:
    """Describe a step as up to date, stale, not built yet or blocked."""
    try:
        if step.is_current():
            saved = _saved_step(step)
            return f"up to date (--force resumes a training saved at step {saved})" if saved else "up to date"
        reasons = "; ".join(step.reasons())
        notes = "".join(f" ({note})" for note in (_progress(step), _earlier_result(step)) if note)
        return f"stale: {reasons}{notes}" if step.artifact.published() else f"{reasons}{notes}"
    except InputError as error:  # one missing source should not hide the rest
        return f"blocked: {error}"


def _progress(step: Step) -> str | None:
    """Describe the work that the history holds for a stale step, or return None if it has none."""
    if not step.artifact.has_begun() or PENDING in step.recipe.inputs.values():
        return None
    if step.finished():
        return None if step.damage() else "already computed, in the history"
    if not (training := training_at(step.artifact.work_folder(step.recipe))):
        return None
    if training.state == "running":
        return f"running, and last saved at step {training.step}"
    if training.state == "diverged":
        return f"diverged at step {training.step}"
    return f"saved at step {training.step}, from which it resumes" if training.step else None


def _saved_step(step: Step) -> int | None:
    """Return the training step of the latest checkpoint that a forced build would resume from."""
    return max(saved_steps(step.artifact.work_folder(step.recipe) / CHECKPOINTS), default=None)


def _earlier_result(step: Step) -> str | None:
    """Name the history's copy of a result whose published file is gone.

    Snakemake deletes outputs before their job starts, so a stopped job leaves only that copy.
    """
    artifact, published = step.artifact, step.artifact.published()
    if not published or artifact.paths[0].exists() or published.recipe.fingerprint == step.recipe.fingerprint:
        return None
    earlier = artifact.history(published.recipe) / artifact.outputs[0]
    return f"the earlier result is {earlier}" if earlier.exists() else None
