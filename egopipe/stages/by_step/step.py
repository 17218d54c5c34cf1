"""A step for each snapshot, and one that gathers their figures. Nothing here trains."""

from collections.abc import Callable, Mapping
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.base.hashes import FileDigests
from egopipe.layout import MODEL, SNAPSHOTS
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure
from egopipe.stages.evaluate import step as evaluate
from egopipe.stages.rollout import step as rollout
from egopipe.stages.train.catalog import training_at, trainings_of
from egopipe.stages.train.snapshots import linked_training, snapshots_in

FOLDER = "by-step"
_VERSION = 1


def evaluate_snapshots(dag: Dag, run: str, robots: Mapping[str, str | None], force: bool) -> None:
    """Without `robots`, each of the run's own datasets is judged as itself."""
    settings = dag.run(run)
    robots = robots or {name: name for name in settings.shares}

    def step_of(file: Path, out: Path) -> Step:
        return evaluate.of_checkpoint(dag, file, robots, settings.evaluate, out, device=settings.train.device)

    _gather(dag, run, "evaluate", step_of, force)


def roll_out_snapshots(dag: Dag, run: str, force: bool) -> None:
    settings, device = rollout.settings_of(dag, run), dag.run(run).train.device

    def step_of(file: Path, out: Path) -> Step:
        return rollout.of_checkpoint(file, settings, out, device, dag.threads, dag.digests)

    _gather(dag, run, "rollout", step_of, force)


def _gather(dag: Dag, run: str, stage: str, step_of: Callable[[Path, Path], Step], force: bool) -> None:
    from egopipe.stages.by_step.report import print_by_step, write_by_step

    training, files = _snapshots(dag.layout.run(run), run)
    folder = dag.layout.run(run) / FOLDER
    steps = {number: step_of(file, folder / f"step-{number}") for number, file in files.items()}
    artifact = dag.artifact(stage, folder)
    main = artifact.outputs[0]

    def recipe(_: FileDigests) -> Recipe:
        inputs = {f"step {number}": step.output_digest(main) for number, step in steps.items()}
        return Recipe(stage, _VERSION, {"training": training}, inputs)

    def build(build: Build) -> None:
        results = {
            number: read_json(step.output(main), "Run the command again.") for number, step in steps.items()
        }
        write_by_step(
            *(build.work / name for name in artifact.outputs), run=run, training=training, results=results
        )

    gathered = Step(f"{run} by step", artifact, recipe, build, list(steps.values()))
    for step in (gathered, *gathered.needs):
        step.forced = force
    ensure(gathered)
    print_by_step(read_json(gathered.output(main), "Run the command again."))
    print(f"{artifact.paths[0]} and {artifact.paths[1]} are ready.")


def _snapshots(folder: Path, run: str) -> tuple[str, dict[int, Path]]:
    """Name the training that `snapshots/` shows, and list its model files with the final one."""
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
