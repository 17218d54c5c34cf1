"""A step for each snapshot, and one that gathers their metrics. Nothing here trains."""

from collections.abc import Callable
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.layout import MODEL, SNAPSHOTS
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure_and_print
from egopipe.stages.train.catalog import training_at, trainings_of
from egopipe.stages.train.snapshots import linked_training, snapshots_in

FOLDER = "by-step"
_VERSION = 1


def learning_curve(
    dag: Dag, run: str, stage: str, step_of: Callable[[Path, Path], Step], force: bool
) -> None:
    """Evaluate each of a run's snapshots with `stage`, and print the metrics by training step.

    `step_of` takes a model file and a folder for its result, and returns the step that evaluates it.
    """
    from egopipe.stages.learning_curve.report import print_curves, write_curves

    training, files = _snapshots(dag.layout.run(run), run)
    folder = dag.layout.run(run) / FOLDER
    steps = {number: step_of(file, folder / f"step-{number}") for number, file in files.items()}
    artifact = dag.artifact(stage, folder)

    def recipe(_: FileDigests) -> Recipe:
        inputs = {f"step {number}": step.output_digest() for number, step in steps.items()}
        return Recipe(stage, _VERSION, {"training": training}, inputs)

    def build(build: Build) -> None:
        results = {number: step.result() for number, step in steps.items()}
        write_curves(*build.outputs, run=run, training=training, results=results)

    gathered = Step(f"{run} by step", artifact, recipe, build, list(steps.values()))
    for step in (gathered, *gathered.needs):
        step.forced = force
    ensure_and_print(gathered, print_curves)


def _snapshots(folder: Path, run: str) -> tuple[str, dict[int, Path]]:
    """Return the id of the training that `snapshots/` links to, and its model files by training step."""
    # A copy of the results may have lost the link.
    published = (each.work for each in trainings_of(folder) if each.state == "published")
    work = linked_training(folder) or next(published, None)
    if not work or not (files := snapshots_in(work)):
        raise InputError(
            f"{folder / SNAPSHOTS} links to no snapshots. Set runs.{run}.train.snapshot_every and train, "
            "with --force if the model is finished already."
        )
    if (training := training_at(work)) and training.receipt and (work / MODEL).exists():
        files.setdefault(training.step, work / MODEL)
    return work.name, files
