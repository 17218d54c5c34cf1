"""`egopipe rollout`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from egopipe.base.errors import InputError
from egopipe.layout import MODEL
from egopipe.stages.options import (
    Checkpoint,
    Force,
    OtherDataset,
    Robot,
    Snapshots,
    StageOptions,
    TrainedRun,
)

if TYPE_CHECKING:
    from egopipe.config.rollout import RolloutSettings
    from egopipe.plan.steps import Step


def _number(meaning: str) -> Any:
    return typer.Option(metavar="N", help=meaning)


def rollout(
    options: StageOptions,
    run: TrainedRun = None,
    checkpoint: Checkpoint = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for a checkpoint's result.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="NAME", help="A preset such as pusht, or a Gymnasium id.")
    ] = None,
    episodes: Annotated[int | None, _number("How many episodes run. Default: 100.")] = None,
    seed: Annotated[int | None, _number("The first episode's seed. Default: 100000.")] = None,
    execute: Annotated[
        int | None, _number("The actions that run of each chunk. Default: as in the client, usually 8.")
    ] = None,
    delay: Annotated[int | None, _number("The steps by which chunks are late. Default: 0.")] = None,
    chunking: Annotated[
        str | None, typer.Option(metavar="WAY", help="How chunks join: plain (default), guided or trained.")
    ] = None,
    robot: Robot = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For a checkpoint, such as cpu. Default: a GPU, if any."),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save the episodes, as a LeRobot dataset.")
    ] = None,
    expert: Annotated[
        bool,
        typer.Option(
            "--expert",
            help="With --record: the suite's expert takes over where the policy goes astray. No result is "
            "written, since the successes are not the policy's.",
        ),
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only check that the run's dataset fits the environment.")
    ] = False,
    dataset: OtherDataset = None,
    force: Force = False,
    snapshots: Snapshots = False,
) -> None:
    """Run a policy in a simulator, and measure how often it does the task.

    With --checkpoint, --set takes the keys of a run's rollout section, as in --set max_steps=400.
    """
    from egopipe.models.downloads import model_path
    from egopipe.plan.steps import ensure_needs
    from egopipe.stages.rollout import step
    from egopipe.stages.rollout.destination import describe_recording, recorded_rollout
    from egopipe.stages.train.step import warn_of_a_new_training

    given = {
        "env": env,
        "episodes": episodes,
        "seed": seed,
        "execute": execute,
        "delay": delay,
        "chunking": chunking,
        "robot": robot,
    }
    if snapshots and (checkpoint or dataset or check):
        raise InputError(
            "--snapshots takes a --run as it was trained, so leave out --checkpoint, --dataset and --check."
        )
    if expert and not record:
        raise InputError("--expert gives corrections to learn from, so name their folder with --record DIR.")
    if record:
        if snapshots or check:
            raise InputError(
                "--record saves the episodes of one model, so leave out --snapshots and --check."
            )
        record = record.expanduser().absolute()  # before the process moves to the project's folder
        recorded_rollout(record)  # refuse the folder before any training
    if run is not None and checkpoint is None:
        if out or device:
            raise InputError(
                "--out and --device apply to --checkpoint. A run has --results and train.device."
            )
        flags: dict[tuple[str, ...], Any] = {
            ("runs", run, "rollout", key): value for key, value in given.items()
        }
        with options.open_dag(
            options.load_for_run(run, dataset, flags), f"rollout {run}" if force else None
        ) as dag:
            if check:
                step.check_before_training(dag, run)
                print(f"{run} fits {step.settings_of(dag, run).env}.")
            elif snapshots:
                from egopipe.stages.learning_curve.step import learning_curve

                section, where = step.settings_of(dag, run), dag.run(run).train.device

                def step_of(file: Path, folder: Path) -> "Step":
                    return step.of_checkpoint(file, section, folder, where, dag.threads, dag.digests)

                learning_curve(dag, run, "rollout", step_of, force)
            else:
                if dataset is not None:
                    warn_of_a_new_training(dag, run, "To run the model as it is, name it with --checkpoint.")
                planned = dag.step("rollout", run)
                if record and expert:
                    own = step.settings_of(dag, run)
                    step.require_experts(own)
                    ensure_needs(planned)
                    model, where = dag.step("train", run).output(MODEL), dag.run(run).train.device
                    step.record_attempts(model, own, record, where, dag.threads_of(run), expert)
                else:
                    planned.build = step.of_run(dag, run, record).build
                    _roll_out(planned, record)
    elif checkpoint is None or run is not None:
        raise InputError("Name the model with either --run NAME or --checkpoint FILE.")
    elif dataset or options.config or options.results or check:
        raise InputError(
            "--dataset, --config, --results and --check apply to --run, and a checkpoint runs as it is. To "
            "choose among a co-trained model's datasets, use --robot."
        )
    elif env is None or not (out or record):
        raise InputError("--checkpoint needs an environment and a folder, as in --env pusht --out rollouts.")
    else:
        file, own = model_path(checkpoint), section_of(given, options.assignments or [])
        if out and not expert:
            planned = step.of_checkpoint(
                file, own, out.expanduser(), device or "auto", options.threads, record=record
            )
            planned.forced = force
            _roll_out(planned, record)
        elif out:
            raise InputError(
                "--expert writes no result, since its successes are not the policy's. Drop --out."
            )
        elif record:
            step.record_attempts(file, own, record, device or "auto", options.threads, expert)
    if record:
        print(describe_recording(record))


def _roll_out(step: "Step", record: Path | None) -> None:
    from egopipe.plan.steps import ensure_and_print, ensure_needs
    from egopipe.stages.rollout.destination import Destination
    from egopipe.stages.rollout.report import print_rollout

    if record:
        if step.artifact.folder.resolve().is_relative_to(record.resolve()):
            raise InputError(f"{record} would hold the result too. Give --record a folder of its own.")
        ensure_needs(step)
        step.forced |= not Destination(record, step.recipe.fingerprint).is_recorded()
    ensure_and_print(step, print_rollout)


def section_of(
    flags: Mapping[str, Any], assignments: Sequence[str], beneath: Mapping[str, Any] | None = None
) -> "RolloutSettings":
    """Build a `rollout` section for a model file, from the command line and the settings `beneath` it."""
    from egopipe.config.layers import Layer, assignment_layer, key_layer
    from egopipe.config.loading import validated_as
    from egopipe.config.rollout import RolloutSettings

    layers = [
        key_layer("the command line", (key,), value) for key, value in flags.items() if value is not None
    ]
    assigned = (assignment_layer(each.removeprefix("rollout.")) for each in assignments)
    return validated_as(RolloutSettings, [Layer("the model file", dict(beneath or {})), *assigned, *layers])
