"""Plan the `train` step, and start its processes. A finished run returns without importing torch."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import launched_rank
from egopipe.config.cameras import Cameras, camera_roles
from egopipe.config.improve import round_name
from egopipe.config.legacy import roles_to_hash
from egopipe.config.models import may_have_code, model_code, with_files
from egopipe.config.runs import RunConfig
from egopipe.layout import CHECKPOINTS, EXTENSION, MODEL, SNAPSHOTS
from egopipe.models.revisions import changed_content
from egopipe.plan.artifacts import Receipt, Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.legacy import without_first_code
from egopipe.plan.steps import Build, Step, ensure, ensure_needs
from egopipe.stages.convert.split import split_input
from egopipe.stages.convert.step import content, ensure_store, listing
from egopipe.stages.normstats import step as normstats
from egopipe.stages.train.leaks import leak_inputs, start_of
from egopipe.stages.train.rounds import (
    CREDIT_VERSION,
    attempts_of,
    judging_attempts,
    keep_the_best,
    rounds_of,
)
from egopipe.stages.train.snapshots import show_snapshots
from egopipe.training.saved_steps import drop_checkpoints

VERSION = 1
THE_MODEL = "the model"  # its key among the inputs of a stage that reads it
START = "the checkpoint in init_from"


def train(dag: Dag, run: str, devices: int = 1) -> None:
    """Run `egopipe train`, in the process that the user started or in one of its ranks."""
    rank, step = launched_rank()[0], dag.step("train", run)
    launches = devices > 1 and "LOCAL_RANK" not in os.environ
    if rounds := rounds_of(dag, run):  # then only the rounds need the ranks
        if launches or rank > 0:
            train(dag, rounds[-1], devices)
    elif launches or rank > 0:
        if launches and (improve := dag.run(run).improve) and improve.rounds > 1:
            train(dag, round_name(run, improve.rounds - 1), devices)
        with console.silenced(rank > 0), console.errors_logged_to(step.artifact.log):
            ensure_needs(step)
            if step.forced or not step.finished():
                if launches:
                    from egopipe.stages.train.launch import launch_ranks

                    launch_ranks(dag, step, devices)
                else:
                    step.build(Build(step))  # the main rank holds the lock, and writes the receipt
                return
    if rank == 0:
        summary = ensure(step).facts["summary"]
        print(f"{step.artifact.folder / MODEL} is ready: {summary}")


def training(dag: Dag, run: str) -> Step:
    """Return the step that trains a run."""
    settings, artifact = dag.run(run), dag.artifact("train", dag.layout.run(run))
    _refuse_its_own_snapshot(run, settings.init_from, artifact.folder)
    needs = [dag.step("convert", name) for name in settings.shares]
    needs += [dag.step("normstats", name) for name in settings.shares if not settings.statistics_file(name)]
    named = (settings.init_from, *map(settings.statistics_file, settings.shares))
    needs += [producer for file in named if file and (producer := dag.producer(file))]
    rounds = [dag.step("train", name) for name in rounds_of(dag, run)]
    attempts = judging_attempts(dag, run) if rounds else attempts_of(dag, run)
    needs += [*attempts, *rounds]

    def recipe_of(digests: FileDigests) -> Recipe:
        recipe = training_recipe(dag, settings, digests, attempts)
        models = {f"the model of round {n}": each.output_digest(MODEL) for n, each in enumerate(rounds, 1)}
        recipe = replace(recipe, inputs={**recipe.inputs, **models})
        return without_first_code(recipe, artifact, remembers=not dag.only_looks)

    def check_data() -> None:
        from egopipe.stages.convert.run import converted_store, refuse_wrong_data
        from egopipe.stages.train.guesses import refuse_a_guessed_calibration
        from egopipe.stages.train.instructions import refuse_unread_instructions

        for name in settings.shares:
            refuse_wrong_data(dag, name)
            refuse_a_guessed_calibration(dag, settings, name)
            refuse_unread_instructions(
                settings.model, name, dag.config.dataset(name), converted_store(dag, name)
            )

    def prepare() -> None:
        """Refuse wrong data before its statistics are computed. A finished model stays usable."""
        require_actions(dag, settings.shares)
        recipe = recipe_of(dag.digests)
        if step.forced or not (artifact.current(recipe) or artifact.finished(recipe)):
            check_data()

    def build(build: Build) -> Mapping[str, Any]:
        if rounds:
            return keep_the_best(dag, run, build)
        from egopipe.stages.convert.run import converted_store
        from egopipe.stages.train.checks import warn_before_training
        from egopipe.stages.train.run import run_training

        check_data()  # again, since a trial forces its training only after `prepare`
        datasets = {name: (dag.config.dataset(name), converted_store(dag, name)) for name in settings.shares}
        warn_before_training(settings, datasets)
        return run_training(dag, run, build)

    def refuse() -> None:
        raise EgopipeError(
            f"Another process is training {run} in {artifact.folder}. Wait for it or stop it, or give "
            "this one its own run name or --results."
        )

    def tidy_up() -> None:
        work = artifact.history(step.recipe)
        drop_checkpoints(work / CHECKPOINTS)
        if not settings.train.extendable:
            drop_checkpoints(work / EXTENSION)
        show_snapshots(work)

    def withdraw_results(receipt: Receipt) -> None:
        """Unpublish the evaluations of the model that this one replaces."""
        for name, stage in dag.stages.items():
            if stage.metrics or name == "improve":
                result = dag.artifact(name, artifact.folder)
                published = result.published()
                if published and published.recipe.inputs.get(THE_MODEL) != receipt.outputs[MODEL]:
                    result.withdraw("describe another model")

    step = Step(
        run,
        artifact,
        recipe_of,
        build,
        list(dict.fromkeys(needs)),
        prepare=prepare,
        when_current=tidy_up,
        before_publishing=withdraw_results,
        when_busy=refuse,
    )
    return step


def warn_of_a_new_training(dag: Dag, run: str, instead: str) -> None:
    """Warn if --dataset makes the run train again. It may look as if it only chose what to evaluate on."""
    step = dag.step("train", run)
    if not step.is_current():
        model = step.artifact.paths[0]
        action = "takes that training from the history" if step.finished() else "trains on it"
        replaced = f", and that replaces {model} (the history keeps it). {instead}" if model.exists() else "."
        console.warn(f"--dataset changes the dataset of the run {run}, so this first {action}{replaced}")


def _refuse_its_own_snapshot(run: str, init_from: str | None, folder: Path) -> None:
    shown = Path(init_from or "").expanduser().parent
    if shown.name == SNAPSHOTS and shown.parent.resolve() == folder.resolve():
        raise InputError(
            f"The init_from of {run} is one of its own snapshots, which give way to those of the new "
            "training. Copy it to another name and start from the copy, or give the continued run a name of "
            "its own."
        )


def code_behind(file: Path, digests: FileDigests) -> dict[str, str]:
    """Return the hashes of the user's or a plug-in's code that a model file runs on."""
    if not may_have_code():  # spares importing torch
        return {}
    from egopipe.policy.model_file import read_model_name

    return model_code(read_model_name(file), digests)


def training_recipe(dag: Dag, run: RunConfig, digests: FileDigests, attempts: Sequence[Step] = ()) -> Recipe:
    """Return the settings and the input hashes that decide a run's model."""

    def digest_of(file: str) -> str:
        if producer := dag.producer(file):
            return producer.output_digest(producer.artifact.outputs[0])
        return digests.of_tree(Path(file).expanduser())

    settings: dict[str, Any] = {
        "datasets": run.shares,
        "data": {},
        "model": run.model.for_recipe(),
        "augment": run.augment.for_recipe(),
        "train": run.train.for_recipe(),
        "normalization": run.normalization,
    }
    inputs = {}
    all_roles = roles_to_hash(run, [_cameras(dag, name) for name in run.shares])
    for name, roles in zip(run.shares, all_roles, strict=True):
        tables = inputs[f"the states and actions of {name}"] = content(dag.step("convert", name), "tables")
        inputs |= split_input(dag, name, tables, f"the held-out split of {name}")
        inputs[f"the frames of {name}"] = content(dag.step("convert", name), "frames")
        settings["data"][name] = dag.config.dataset(name).statistics_settings()
        if edits := dag.config.dataset(name).camera_edits():
            settings["data"][name]["camera_edits"] = edits
        if weights := dag.config.dataset(name).weights:
            settings["data"][name]["weights"] = [list(each) for each in weights.items()]  # order matters
        if roles:
            settings["data"][name]["camera_roles"] = roles
        if file := run.statistics_file(name):
            del settings["data"][name]["stats"]
            inputs[f"the statistics file of {name}"] = digest_of(file)
        else:
            settings["data"][name]["normstats"] = normstats.VERSION
    for key, value in run.model.pretrained_parts().input_files().items():
        if (path := Path(value).expanduser()).exists():  # otherwise it is a name on the hub
            settings["model"] = with_files(settings["model"], {key: None})
            inputs[f"the content of model.{key}"] = digests.of_tree(path)
    inputs |= model_code(run.model.name, digests) | hub_inputs(dag, run)
    if run.init_from:
        inputs[START] = digest_of(start_of(dag, run.init_from))
    if attempts or any(listing(dag.step("convert", name)).has_attempts for name in run.shares):
        settings["the version of credit for attempts"] = CREDIT_VERSION
    for number, step in enumerate(attempts, 1):
        inputs[f"the attempts of round {number}"] = step.output_digest()
    return Recipe("train", VERSION, settings, inputs | leak_inputs(dag, run))


def hub_inputs(dag: Dag, run: RunConfig) -> dict[str, str]:
    """Return the content of the run's repositories on the hub, for those that have changed."""
    contents = {name: dag.cached(_hub_content, name) for name in run.model.pretrained_parts().hub_names()}
    return {f"the hub's {name}": each for name, each in contents.items() if each}


def _hub_content(dag: Dag, name: str) -> str | None:
    return changed_content(name, dag.layout.sources, remembers=not dag.only_looks)


def _cameras(dag: Dag, dataset: str) -> Cameras:
    converted = dag.step("convert", dataset)
    names = listing(converted).cameras
    given = dag.config.dataset(dataset).stated_roles(names)
    known = given if converted.finished() else {camera: given[camera] for camera in names if camera in given}
    return Cameras(names, camera_roles(dataset, names, known))


def require_actions(dag: Dag, datasets: Iterable[str]) -> None:
    """Convert the datasets if necessary, and raise if one has no actions."""
    for dataset in datasets:
        if ensure_store(dag, dataset).action_dim is None:
            raise InputError(
                f"Dataset {dataset} ({dag.layout.dataset(dataset)}) has no actions, so a policy has "
                "nothing to learn from it. It can feed egopipe.ClipLoader. To train, put a table of states "
                f"and actions beside each video, or name the action column in datasets.{dataset}.action."
            )
