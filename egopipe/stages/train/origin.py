"""Build a model file's provenance: the record of how the model was made."""

import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from egopipe.base.hashes import fingerprint
from egopipe.base.machine import provenance
from egopipe.config.runs import RunConfig
from egopipe.config.urdf import UrdfSettings
from egopipe.data.store import StoredEpisode
from egopipe.data.store.manifest import FULL_SIZE_KEY, column_file
from egopipe.layout import for_each_source, listed_sources, local_source
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.policy.model_file import ModelFile
from egopipe.sim.registry import suite_names
from egopipe.stages.convert.split import split_of
from egopipe.stages.convert.step import source_hash
from egopipe.stages.train.catalog import timestamp
from egopipe.stages.train.leaks import SIGNATURES, knows_its_episodes, signatures_trained_on, start_provenance
from egopipe.training.datasets import TrainingSet

SEEDS = "attempted_seeds"  # the provenance's key for a list of [environment, first seed, last seed]
_OF_A_PROCESS = ("device", "ranks", "threads", "precision", "git_commit", "git_modified")


def origin(dag: Dag, run: str, recipe: Recipe, sets: Sequence[TrainingSet]) -> dict[str, Any]:
    """Return the part of the provenance that is the same at every step."""
    settings = dag.run(run)
    start = start_provenance(dag, settings)
    seeds = [*(start or {}).get(SEEDS, ()), *_attempted_seeds(settings, sets)]
    return provenance(["torch", "numpy"]) | {
        "run": run,
        "fingerprint": recipe.fingerprint,
        "seed": settings.train.seed,
        "inputs": dict(recipe.inputs),
        "files": _files(dag, settings),
        "datasets": {each.robot.name: _dataset(dag, each) for each in sets},
        "held_out_episodes": {each.robot.name: sorted(each.held_out_ids) for each in sets},
        SIGNATURES: _signatures(dag, sets, start or {}),
        "inherits_unknown_episodes": start is not None and not knows_its_episodes(start),
        **({SEEDS: seeds} if seeds else {}),
        "rollout": _simulator(settings),
    }


def at_step(origin: Mapping[str, Any], step: int, processes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the model's whole provenance after a step. Its stored key for `processes` is "attempts"."""
    earlier = [dict(each) for each in processes if each["from_step"] < step] or [*map(dict, processes)]
    latest = {key: earlier[-1][key] for key in _OF_A_PROCESS} if earlier else {}
    return {**origin, **latest, "date": timestamp(), "step": step, "attempts": earlier}


def sources_of(model: ModelFile, robot: str | None) -> list[str]:
    """Return the sources of that robot, or else of all, and then those of the people trained as a robot."""
    datasets = model.provenance.get("datasets", {})
    robots = [robot] if robot in model.robot_names else model.robot_names
    people = [name for name in datasets if name not in model.robot_names]
    settings = (datasets.get(name, {}).get("settings", {}) for name in (*robots, *people))
    return [source for each in settings for source in listed_sources(each.get("source") or ())]


def seeds_used(model: ModelFile, env: str) -> list[range]:
    """Return the seeds of an environment that a model, or one before it, learned from or was chosen on."""
    return [range(first, last + 1) for name, first, last in model.provenance.get(SEEDS, ()) if name == env]


def _attempted_seeds(run: RunConfig, sets: Sequence[TrainingSet]) -> Iterator[list[Any]]:
    """Yield the simulated episodes that a run learns from or is chosen by, in rounds or recorded rollouts."""
    if run.improve:
        yield [run.improve.env, run.improve.played_seeds[0], run.improve.played_seeds[-1]]
    for dataset in sets:
        yield from dataset.store.manifest.about.get("attempted_seeds", ())


def _episode_hash(episode: StoredEpisode) -> str:
    """Hash an episode's actions and states."""
    files = episode.record.files
    return fingerprint(
        [files[name].sha256 for name in map(column_file, ("action", "state")) if name in files]
    )


def whole_source(source: str | Sequence[str]) -> str | list[str]:
    """Return the source with each local path made absolute."""
    return for_each_source(source, lambda each: str(path.resolve()) if (path := local_source(each)) else each)


def project_commit() -> dict[str, Any]:
    """Return the project's git commit, and whether a tracked file differs from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        lines = []
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), "")
    if not commit.isalnum():  # there is no repository, or it has no commit yet
        return {"git_commit": None, "git_modified": None}
    return {"git_commit": commit, "git_modified": any(not line.startswith(b"#") for line in lines)}


def _dataset(dag: Dag, dataset: TrainingSet) -> dict[str, Any]:
    name, about = dataset.robot.name, dataset.store.manifest.about
    settings = dag.config.dataset(name)
    paths = {"source": whole_source(settings.source)}
    paths |= {key: whole_source(file) for key, file in settings.list_files().items()}
    recorded: dict[str, Any] = settings.model_dump(mode="json") | paths
    if isinstance(urdf := settings.actions.urdf, UrdfSettings):
        recorded["actions"]["urdf"]["file"] = whole_source(urdf.file)
    return {
        "settings": recorded,
        "format": about.get("format"),
        "revision": about.get("revision"),
        "source_hash": source_hash(dag.step("convert", name)),
        "frames": sum(map(len, dataset.store.episodes)),
        "trained_on": {
            each.id: _episode_hash(each) for each in dataset.store.episodes if each.id in dataset.training_ids
        },
        "full_size_cameras": [
            camera
            for camera in dataset.store.cameras
            if all(
                each.findings.get(camera, {}).get(FULL_SIZE_KEY)
                for each in dataset.store.manifest.episodes
                if camera in each.cameras
            )
        ],
        "skipped": {each["episode"]: each["fault"] for each in about.get("skipped", ())},
    }


def _signatures(dag: Dag, sets: Sequence[TrainingSet], start: Mapping[str, Any]) -> str:
    """Return, as JSON, the signatures of all episodes that this model and its ancestors train on."""
    own = (each for dataset in sets for each in split_of(dag, dataset.robot.name).training_signatures)
    texts = (json.dumps(each, separators=(",", ":")) for each in (*signatures_trained_on(start), *own))
    return f"[{','.join(dict.fromkeys(texts))}]"


def _simulator(run: RunConfig) -> dict[str, Any] | None:
    """Return the run's `rollout` section, for `compare`, if it names an installed suite."""
    if run.rollout is None or run.rollout.env not in suite_names():
        return None
    return run.rollout.model_dump(mode="json", exclude_defaults=True)


def _files(dag: Dag, run: RunConfig) -> dict[str, str]:
    """Map each file name in the settings to its absolute path."""
    named = {
        file: dag.input_path(file) for file in (run.init_from, *map(run.statistics_file, run.shares)) if file
    }
    named |= {file: Path(file).expanduser() for file in run.model.pretrained_parts().input_files().values()}
    return {file: str(path.resolve()) for file, path in named.items() if path.exists()}
