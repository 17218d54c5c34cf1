"""`egopipe status`: what is stale, and why."""

from egopipe.base.errors import InputError
from egopipe.layout import CHECKPOINTS
from egopipe.plan.steps import PENDING, Step
from egopipe.stages.dag import Dag


def print_status(dag: Dag) -> None:
    print(f"Config: {' + '.join(layer.origin for layer in dag.loaded.file_layers)}")
    steps = [dag.step(stage, name) for stage, name in dag.described()]
    width = max((len(step.label) for step in steps), default=0)
    for step in steps:
        print(f"{step.label:<{width}}  {_state(step)}")


def _state(step: Step) -> str:
    try:
        if step.is_current():
            return "up to date"
        reasons = "; ".join(step.reasons())
        notes = "".join(f" ({note})" for note in (_progress(step), _earlier_result(step)) if note)
        return f"stale: {reasons}{notes}" if step.artifact.published() else f"{reasons}{notes}"
    except InputError as error:  # one missing source should not hide the rest
        return f"blocked: {error}"


def _progress(step: Step) -> str | None:
    if not step.artifact.has_begun() or PENDING in step.recipe.inputs.values():
        return None
    if step.finished():
        return "already computed, in the history"
    saved = max((step.artifact.work_folder(step.recipe) / CHECKPOINTS).glob("step-*[0-9]"), default=None)
    return f"saved at step {int(saved.name.removeprefix('step-'))}, from which it resumes" if saved else None


def _earlier_result(step: Step) -> str | None:
    """Snakemake deletes outputs before their job starts, so after a stop only the history has them."""
    artifact, published = step.artifact, step.artifact.published()
    if not published or artifact.paths[0].exists() or published.recipe.fingerprint == step.recipe.fingerprint:
        return None
    earlier = artifact.history(published.recipe) / artifact.outputs[0]
    return f"the earlier result is {earlier}" if earlier.exists() else None
