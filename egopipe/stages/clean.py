"""`egopipe clean`: the only thing that deletes finished work."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import PARTIAL_SUFFIX, exclusive
from egopipe.config.loading import LoadedConfig
from egopipe.config.schema import Config
from egopipe.data.store.manifest import read_manifest
from egopipe.data.store.summary import size_text
from egopipe.data.store.writing import EPISODES
from egopipe.layout import CHECKPOINTS, HISTORY, MANIFEST, Layout
from egopipe.plan.artifacts import published_fingerprints
from egopipe.plan.steps import PENDING, Step
from egopipe.stages.project import Plan
from egopipe.stages.status import all_steps


def clean(loaded: LoadedConfig, *, delete: bool) -> None:
    """List what is neither published nor what the config asks for, and delete it if told to."""
    folders = list(_artifact_folders(loaded.layout))
    with Plan(loaded.config, loaded.layout) as plan, ExitStack() as locks:
        for lock in (lock for folder in folders if delete for lock in folder.glob(".*.lock")):
            locks.enter_context(exclusive(lock, partial(_refuse, lock)))
        steps = all_steps(loaded, plan, with_arms=True)
        unused = [
            path
            for folder in folders
            for path in _unused_in(folder, [step for step in steps if step.artifact.folder == folder])
        ]
        named = _named_inputs(loaded.config)
        unused = [path for path in unused if not any(each.is_relative_to(path.resolve()) for each in named)]
        sizes = [_size(path) for path in unused]
        for path, size in zip(unused, sizes, strict=True):
            resumable = " (an unfinished training, with settings other than this config's)"
            print(f"{size_text(size):>10}  {path}{resumable if (path / CHECKPOINTS).exists() else ''}")
            if delete:
                _delete(path)
    if not unused:
        print("Nothing is unused.")
    elif delete:
        print(f"Deleted {size_text(sum(sizes))}.")
    else:
        print(f"{size_text(sum(sizes))} is unused. Nothing was deleted; add --delete to do so.")


def _named_inputs(config: Config) -> list[Path]:
    """The files that runs start from, which may well lie in a history folder."""
    names = [
        name
        for run in config.runs.values()
        for name in (
            run.init_from,
            *map(run.statistics_file, run.datasets),
            *run.model.input_files().values(),
        )
    ]
    return [Path(name).expanduser().resolve() for name in names if name]


def _artifact_folders(layout: Layout) -> Iterator[Path]:
    """The folders that a stage has worked in, which its lock file proves."""
    for parent, folders, files in os.walk(layout.root):
        if HISTORY in folders and any(name.startswith(".") and name.endswith(".lock") for name in files):
            yield Path(parent)
            folders[:] = [name for name in folders if name not in (HISTORY, EPISODES)]
        if Path(parent) in (layout.sources, layout.cache):
            folders.clear()
        folders.sort()


def _unused_in(folder: Path, steps: Sequence[Step]) -> Iterator[Path]:
    wanted = {step: _wanted_fingerprint(step) for step in steps}
    if None in wanted.values():
        return  # what the config needs from this folder cannot be told yet
    kept = published_fingerprints(folder) | set(wanted.values())
    history = sorted((folder / HISTORY).iterdir())
    yield from (work for work in history if work.name not in kept)
    yield from sorted(folder.glob(f".*{PARTIAL_SUFFIX}"))

    # An interrupted conversion has episodes that no manifest lists yet.
    conversions = [step for step in steps if MANIFEST in step.artifact.outputs]
    manifests = [work / MANIFEST for work in history if work.name in kept and (work / MANIFEST).exists()]
    if manifests and all(step.finished() for step in conversions):
        used = {folder / episode.path for path in manifests for episode in read_manifest(path).episodes}
        yield from sorted(set((folder / EPISODES).iterdir()) - used)


def _wanted_fingerprint(step: Step) -> str | None:
    try:
        return None if PENDING in step.recipe.inputs.values() else step.recipe.fingerprint
    except InputError:
        return None


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _size(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if not file.is_dir())


def _refuse(lock: Path) -> None:
    raise EgopipeError(
        f"A stage is running in {lock.parent}, so nothing was deleted. Try again when it ends."
    )
