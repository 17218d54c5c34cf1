"""Define the step that rolls out a model. torch is imported only if there is something to compute."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.base.modules import project_modules, scene_files
from egopipe.base.text import some
from egopipe.config.cameras import Cameras, camera_roles
from egopipe.config.models import model_actions
from egopipe.config.people import body_names, teachers_of
from egopipe.config.rollout import RolloutSettings
from egopipe.layout import MODEL, listed_sources
from egopipe.plan.artifacts import Artifact, Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.sim.registry import as_trained, suite_code, suite_digest, suite_of
from egopipe.sim.wiring import PolicySpec, wire
from egopipe.sim.workers import Worker, started_workers
from egopipe.stages.convert.step import ensure_store
from egopipe.stages.rollout.destination import Destination
from egopipe.stages.rollout.prompts import Prompts
from egopipe.stages.table import STAGES
from egopipe.stages.train.step import THE_MODEL, code_behind, require_actions

_VERSION = 1


def metrics(result: Mapping[str, Any]) -> dict[str, float | None]:
    return {key: result[key] for key in ("score", "success_rate")}


def of_run(dag: Dag, run: str, record: Path | None = None) -> Step:
    training, settings = dag.step("train", run), settings_of(dag, run)

    def build(build: Build) -> None:
        device = dag.run(run).train.device
        _build(build, run, training.output(MODEL), settings, device, dag.threads_of(run), record)

    def prepare() -> None:
        if not training.receipt and (training.forced or not training.finished()):
            check_before_training(dag, run)

    return Step(
        run,
        dag.artifact("rollout", dag.layout.run(run)),
        lambda digests: rollout_recipe(settings, training.output_digest(MODEL), digests),
        build,
        [training],
        prepare,
    )


def of_checkpoint(
    file: Path,
    settings: RolloutSettings,
    out: Path,
    device: str,
    threads: int | None,
    hashes: FileDigests | None = None,
    record: Path | None = None,
) -> Step:
    """Return the step for a model file outside any project. Its earlier results are kept in `out`."""
    _require_file(file)
    artifact = Artifact("rollout", out, STAGES["rollout"].outputs, hashes or FileDigests())
    artifact.refuse_files_of_others()
    return Step(
        str(file),
        artifact,
        partial(recipe_of_file, settings, file),
        lambda build: _build(build, str(file), file, settings, device, threads, record),
    )


def record_attempts(
    model: Path,
    settings: RolloutSettings,
    folder: Path,
    device: str = "auto",
    threads: int | None = None,
    expert: bool = False,
) -> None:
    """Play a model's episodes, and write them to `folder` as a LeRobot dataset. No result is written.

    Nothing is played if the folder has this recording already, and one that was cut short starts again. With
    `expert`, the suite's expert takes over where the policy goes astray.
    """
    _require_file(model)
    if expert:
        require_experts(settings)
    to = Destination(folder, recipe_of_file(settings, model, FileDigests()).fingerprint, expert)
    if not to.is_recorded():
        with workers_for(settings, threads) as workers:
            from egopipe.stages.rollout.recording import recording
            from egopipe.stages.rollout.run import play_model

            play_model(str(model), model, settings, device, workers, partial(recording, to))


def require_experts(settings: RolloutSettings) -> None:
    if lacking := [task.name for task in suite_of(settings).tasks if task.expert is None]:
        raise InputError(
            f"There is no expert for {some(lacking)}, so nobody can take over. Choose other tasks, or record "
            "without the expert."
        )


def _require_file(model: Path) -> None:
    if not model.is_file():
        raise InputError(f"{model} is no file. Name a model.ckpt that `egopipe train` wrote.")


def settings_of(dag: Dag, run: str) -> RolloutSettings:
    if (settings := dag.run(run).rollout) is None:
        raise InputError(
            f"runs.{run} has no `rollout` section. Add one such as `rollout: {{env: pusht}}`, or give --env."
        )
    return settings


def rollout_recipe(settings: RolloutSettings, model: str, digests: FileDigests) -> Recipe:
    from importlib.metadata import PackageNotFoundError, version

    inputs = {THE_MODEL: model, **suite_code(settings, digests)}
    module, colon, _ = settings.env.partition(":")
    if colon:
        modules = project_modules(module)
        for name, file in (modules | scene_files(modules, json.dumps(settings.options))).items():
            inputs[f"the environment's {name}"] = digests.of_file(file)
    suite, simulator = suite_of(settings), None
    with suppress(PackageNotFoundError, ValueError):  # a module of the project has no version
        simulator = version(suite.package)
    described = {"rollout": settings.for_recipe(), "simulator's version": simulator}
    if declared := suite_digest(suite):
        described["suite's tasks"] = declared
    return Recipe("rollout", _VERSION, described, inputs)


def recipe_of_file(settings: RolloutSettings, file: Path, digests: FileDigests) -> Recipe:
    recipe = rollout_recipe(settings, digests.of_file(file), digests)
    return replace(recipe, inputs={**recipe.inputs, **code_behind(file, digests)})


def check_before_training(dag: Dag, run: str) -> None:
    """Try the environment, and check it against the store that the policy will learn from."""
    from egopipe.policy.input_transform import input_transform_of
    from egopipe.stages.rollout.joints import require_one_order

    entry, settings = dag.run(run), settings_of(dag, run)
    robots = body_names(entry, dag.config.datasets)
    name = settings.robot or robots[0]
    if name not in robots or (settings.robot is None and len(robots) > 1):
        raise InputError(
            f"rollout.robot should name the dataset of {run} that the policy acts as. "
            f"{suggest(settings.robot or '', robots)}"
        )
    teachers = teachers_of(name, entry, dag.config.datasets)
    sources = [source for each in teachers for source in listed_sources(dag.config.dataset(each).source)]
    settings = as_trained(settings, sources)
    with started_workers(settings, 1) as (worker,):
        env = worker.receive()
    require_actions(dag, entry.shares)
    store, dataset = ensure_store(dag, name), dag.config.dataset(name)
    roles = camera_roles(name, store.cameras, dataset.stated_roles(store.cameras))
    (read,) = entry.model.camera_places([Cameras(store.cameras, roles)])
    tasks = {
        task for each in teachers for episode in ensure_store(dag, each).episodes for task in episode.tasks
    }
    policy = PolicySpec(
        dataset=name,
        cameras={camera: size for camera, size in store.frame_sizes().items() if camera in read},
        state_dim=store.state_dim or 0,
        action_dim=store.action_dim or 0,
        fps=store.episodes[0].fps / dataset.actions.frames_per_tick,
        actions=model_actions(entry.model, name, dataset.actions, per_step=False),
        needs_prompt=len(tasks) > 1 and entry.model.capabilities.reads_prompt,
        max_delay=dataset.actions.ticks_within(entry.model.capabilities.max_delay),
        intake=input_transform_of(dataset, store) or {},
        state_names=store.manifest.state_names,
        action_names=store.manifest.action_names,
    )
    require_one_order(policy, env, wire(policy, env, settings), settings)
    for prompt in Prompts(settings, sorted(tasks), policy.needs_prompt).fixed.values():
        entry.model.check_prompt(prompt, sorted(tasks))


def _build(
    build: Build,
    name: str,
    model: Path,
    settings: RolloutSettings,
    device: str,
    threads: int | None,
    record: Path | None,
) -> None:
    to = Destination(record, build.fingerprint) if record else None
    if to and to.is_recorded():
        to = None
    with workers_for(settings, threads) as workers:
        from egopipe.stages.rollout.recording import recording
        from egopipe.stages.rollout.run import play_model, write_result

        recorded = partial(recording, to) if to else None
        rollout = play_model(name, model, settings, device, workers, recorded, is_test=True)
        write_result(build, name, rollout, workers)


def workers_for(settings: RolloutSettings, threads: int | None) -> AbstractContextManager[list[Worker]]:
    """Start the workers, which load the simulator while the caller loads torch."""
    episodes = settings.episodes * len(suite_of(settings).tasks)
    return started_workers(settings, min(threads or usable_cores(), usable_cores(), episodes))
