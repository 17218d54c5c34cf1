"""The simulators that `rollout.env` and a `sim:` source can name, and which of their tasks are meant."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any
from urllib.parse import parse_qsl

from pydantic import ValidationError

from egopipe.base import plugins
from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.modules import scene_files
from egopipe.config.rollout import RolloutSettings
from egopipe.layout import SIM_SOURCE, listed_sources
from egopipe.sim.gym import GymEnvironment
from egopipe.sim.suite import Suite, Task

_GROUP = "egopipe.envs"
_BUILT_IN = {
    "pusht": "egopipe.sim.pusht:PUSHT",
    "aloha_transfer_cube": "egopipe.sim.aloha:TRANSFER_CUBE",
    "aloha_insertion": "egopipe.sim.aloha:INSERTION",
    "metaworld": "egopipe.sim.metaworld:METAWORLD",
}
_DEMONSTRATIONS = 50  # of each task, unless the source says otherwise
_TASK = "*"  # in a Gymnasium id, where the task's name goes


def suite_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *plugins.offered(_GROUP)]))


def suite_of(settings: RolloutSettings) -> Suite:
    """Return the suite that `env` names, with only the chosen tasks."""
    suite = _whole_suite(settings)
    if settings.tasks is None:
        return suite
    tiers = settings.tasks if isinstance(settings.tasks, dict) else {None: settings.tasks}
    chosen: dict[str, Task] = {}
    for tier, entries in tiers.items():
        for entry in entries:
            named = [task for task in suite.tasks if entry in (task.name, task.tier)]
            if not named:
                valid = {name for task in suite.tasks for name in (task.name, task.tier) if name}
                raise InputError(f"tasks: {settings.env} has no task {entry!r}. {suggest(entry, valid)}")
            for task in named:
                tiered = replace(task, tier=tier or task.tier)
                if chosen.setdefault(task.name, tiered).tier != tiered.tier:
                    raise InputError(f"rollout.tasks puts {task.name!r} in two tiers. Keep it in one.")
    return replace(suite, tasks=[chosen[task.name] for task in suite.tasks if task.name in chosen])


def gym_id(env: str, task: str) -> str:
    """Return what the task's environment is made from: its name, or the Gymnasium id that holds it."""
    return env.replace(_TASK, task) if _TASK in env else task


def _whole_suite(settings: RolloutSettings) -> Suite:
    env = settings.env
    if env in plugins.offered(_GROUP):
        return plugins.load(_GROUP, env, _BUILT_IN, _fault_of)
    if env in _BUILT_IN:
        return resolve_name(_BUILT_IN[env])
    module, colon, _ = env.partition(":")
    package = module.partition(".")[0] if colon else "gymnasium"
    if _TASK not in env:
        if settings.tasks is not None:
            raise InputError(
                f"rollout.tasks is set, and {env} is one environment. Write `*` where the task's name goes "
                f"in its id, as in my_tasks:*-v0, or name a suite. {suggest(env, suite_names())}"
            )
        return Suite([Task(env, GymEnvironment)], package)
    if settings.tasks is None:
        raise InputError(f"List in rollout.tasks the names that take the place of `*` in {env}.")
    listed = settings.tasks.values() if isinstance(settings.tasks, dict) else [settings.tasks]
    names = dict.fromkeys(name for names in listed for name in names)
    return Suite([Task(name, GymEnvironment) for name in names], package)


def _fault_of(offered: object) -> str | None:
    if not isinstance(offered, Suite):
        return "that is not an egopipe.Suite"
    names = [task.name for task in offered.tasks]
    return None if names and len(set(names)) == len(names) else "it needs tasks, each with a name of its own"


def suite_digest(suite: Suite) -> str | None:
    """Hash a suite's version, instructions and tiers for a recipe. Return None if it has none of them."""
    if suite.version == 1 and not any(task.instruction or task.tier for task in suite.tasks):
        return None
    return fingerprint([suite.version, [[task.name, task.instruction, task.tier] for task in suite.tasks]])


def suite_code(settings: RolloutSettings, digests: FileDigests) -> dict[str, str]:
    """Return the hashes of a plug-in suite's code and scenes, as inputs of a recipe. Others have none."""
    if settings.env not in plugins.offered(_GROUP):
        return {}
    _whole_suite(settings)
    modules = plugins.files_of(_GROUP, settings.env)
    sources = {path: file for path, file in modules.items() if file.suffix == ".py"}
    code = plugins.hashed("simulator", modules, digests)
    # By content alone, since their paths depend on where the package is installed.
    if scenes := sorted(map(digests.of_file, scene_files(sources, json.dumps(settings.options)).values())):
        code["the simulator's scenes"] = fingerprint(scenes)
    return code


def read_source(source: str) -> RolloutSettings:
    """Read `sim:SUITE?tasks=a,b&episodes=50&cameras=c&by=people`.

    Any other key is an option of the environment.
    """
    env, _, query = source.removeprefix(SIM_SOURCE).partition("?")
    if env not in suite_names():
        raise InputError(f"{source} names no simulator with experts. {suggest(env, suite_names())}")
    try:
        pairs = parse_qsl(query, strict_parsing=True, keep_blank_values=True)
        given = dict(pairs)
        if len(given) < len(pairs):
            raise ValueError("a key is given twice")
        if given.pop("by", "robot") not in ("robot", "people"):
            raise ValueError("`by` should be robot or people")
        tasks, cameras = (_listed(given.pop(key, None)) for key in ("tasks", "cameras"))
        return RolloutSettings.model_validate(
            {
                "env": env,
                "tasks": tasks,
                "cameras": {camera: camera for camera in cameras or ()},
                "episodes": given.pop("episodes", _DEMONSTRATIONS),
                "options": {key: _value(text) for key, text in given.items()},
            }
        )
    except ValueError as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            cause = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
        raise InputError(
            f"Cannot read the source {source}: {cause}. Write it as sim:{env}?tasks=NAME,NAME&episodes=50."
        ) from None


def is_of_people(source: str) -> bool:
    """Return whether a source names the recordings of a suite's stand-in for people."""
    return source.startswith(SIM_SOURCE) and ("by", "people") in parse_qsl(source.partition("?")[2])


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [entry.strip() for entry in text.split(",")]


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def as_trained(settings: RolloutSettings, source: str | Sequence[str] | None) -> RolloutSettings:
    """Fill in the tasks and options with which the demonstrations of this source were made.

    Several `sim:` entries give all their tasks, and the options of the first.
    """
    own = SIM_SOURCE + settings.env
    generated = [read_source(each) for each in listed_sources(source or ()) if each.partition("?")[0] == own]
    defaults = generated[0].options if generated else suite_of(settings).options_for_recordings
    tasks = settings.tasks
    if tasks is None and generated and all(each.tasks for each in generated):
        tasks = tuple(dict.fromkeys(name for each in generated for name in each.tasks or ()))
    return settings.model_copy(update={"options": {**defaults, **settings.options}, "tasks": tasks})


def options_in_effect(settings: RolloutSettings) -> dict[str, Any]:
    """Return the options together with the environment's defaults for the others, to compare two tests."""
    return {**suite_of(settings).tasks[0].environment.options, **settings.options}
