"""`egopipe clean`: list or delete unused results.

No other command deletes finished work, and this one deletes only files that egopipe wrote.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import PARTIAL_NAME, exclusive, size_text
from egopipe.base.text import counted
from egopipe.commands import runs
from egopipe.commands.show.views import outdated_views
from egopipe.data.sources.recordings import missing_entries
from egopipe.data.store.manifest import read_manifest
from egopipe.data.store.writing import committed_record
from egopipe.data.store.zarr_layout import METADATA
from egopipe.layout import CHECKPOINTS, EPISODES, HISTORY, MANIFEST, SNAPSHOTS, Layout
from egopipe.plan.artifacts import RECEIPT, Artifact, read_receipt
from egopipe.plan.dag import Dag, NamedPaths
from egopipe.plan.steps import PENDING, Step
from egopipe.stages.table import STAGES
from egopipe.stages.train.snapshots import linked_training, written_snapshots
from egopipe.stages.train.step import START

_HISTORY_NAME = re.compile(r"[0-9a-f]{20}(\.(earlier|again)-[0-9]+|\.copied)?")


@dataclass(frozen=True)
class Unused:
    """A result, an episode or a leftover file that nothing current uses."""

    path: Path
    files: Sequence[Path]  # those at or under `path` that egopipe wrote


def clean(dag: Dag, *, delete: bool) -> None:
    """List what is neither published nor asked for by the config, and delete it if told to."""
    folders, total, count = list(_artifact_folders(dag.layout)), 0, 0
    steps_in = defaultdict(list)
    names_left: dict[tuple[int, int], int] = {}
    for step in dag.all_steps():
        steps_in[step.artifact.folder].append(step)
    trainings = {entry["folder"]: entry for entry in runs.entries(dag.layout.root)}
    published = (entry for entry in trainings.values() if entry["state"] == "published")
    starts = {entry["inputs"][START] for entry in published if START in entry["inputs"]}
    for folder in folders if delete else ():
        _locked(folder).close()  # refuse before deleting anything, if a stage is running
    for folder in folders:
        with _locked(folder) if delete else nullcontext():
            for unused in _unused_in(folder, steps_in[folder], starts, dag):
                size = sum(_bytes_freed(file, names_left) for file in unused.files)
                print(f"{size_text(size):>10}  {unused.path}{_remarks(unused)}")
                if training := trainings.get(str(unused.path)):
                    print(f"{'':>10}  {runs.in_words(training)}")
                total, count = total + size, count + 1
                if delete:
                    _delete(unused)
    if not count:
        print("Nothing is unused.")
    elif delete:
        print(f"Deleted {size_text(total)}.")
    else:
        print(f"{size_text(total)} is unused. Nothing was deleted; add --delete to do so.")


def _bytes_freed(file: Path, names_left: dict[tuple[int, int], int]) -> int:
    """Return the bytes that deleting a file frees.

    Episodes share frames by hard links, so only a file's last name counts. `names_left` counts them by inode.
    """
    status = file.lstat()
    if EPISODES not in file.parts[-5:]:
        return status.st_size
    inode = status.st_dev, status.st_ino
    names_left[inode] = names_left.get(inode, status.st_nlink) - 1
    return 0 if names_left[inode] else status.st_size


def _locked(folder: Path) -> ExitStack:
    """Take all the stages' locks in a folder, or raise if a stage is running there."""
    with ExitStack() as locks:
        for lock in folder.glob(".*.lock"):
            locks.enter_context(exclusive(lock, partial(_refuse, lock)))
        return locks.pop_all()


def _artifact_folders(layout: Layout) -> Iterator[Path]:
    """Yield the folders that a stage has worked in, which are those with its lock file."""
    for parent, folders, files in os.walk(layout.root):
        if HISTORY in folders and any(f".{stage}.lock" in files for stage in STAGES):
            yield Path(parent)
            folders[:] = [name for name in folders if name not in (HISTORY, EPISODES)]
        if Path(parent) in (layout.sources, layout.cache):
            folders.clear()
        folders.sort()


def _unused_in(folder: Path, steps: Sequence[Step], starts: set[str], dag: Dag) -> list[Unused]:
    """List what is unused in one folder. `starts` has the hashes of published models' `init_from` files."""
    wanted, named = {_wanted_fingerprint(step) for step in steps}, dag.named
    if None in wanted or _has_lost_its_source(folder, dag):
        return []  # what the config needs from it is not known yet, or could not be made again
    forced = (step.artifact.work_folder(step.recipe) for step in steps)
    wanted |= {work.name for work in forced if (work / CHECKPOINTS).exists()}
    published = (dag.artifact(stage, folder).published() for stage in STAGES)
    wanted |= {receipt.recipe.fingerprint for receipt in published if receipt}
    wanted |= {shown.name for shown in [linked_training(folder)] if shown}
    snapshots = folder.glob(f"{HISTORY}/*/{SNAPSHOTS}/*.ckpt") if starts else ()
    wanted |= {file.parent.parent.name for file in snapshots if dag.digests.of_tree(file) in starts}
    found = [
        Unused(work, _written_in_history(work, dag))
        for work in _own_entries(folder / HISTORY, named)
        if _HISTORY_NAME.fullmatch(work.name) and work.name not in wanted
    ]
    found += _partial_files(folder, named)
    found += [Unused(page, [page]) for page in outdated_views(dag, folder) if not named.covers(page)]
    # An interrupted conversion has episodes that no manifest lists yet.
    if all(step.finished() for step in steps if MANIFEST in step.artifact.outputs):
        going = {file for unused in found for file in unused.files}
        manifests = {*folder.glob("manifest*.json"), *folder.glob(f"{HISTORY}/*/{MANIFEST}")} - going
        found += _unused_episodes(folder, manifests, named) if manifests else []
    return [unused for unused in found if unused.files]


def _has_lost_its_source(folder: Path, dag: Dag) -> bool:
    dataset = dag.config.datasets.get(folder.name) if folder.parent == dag.layout.datasets else None
    return bool(dataset and missing_entries(dataset.source))


def _wanted_fingerprint(step: Step) -> str | None:
    """Return the fingerprint that the config asks of a step, or None if it is not known yet."""
    try:
        return None if PENDING in step.recipe.inputs.values() else step.recipe.fingerprint
    except InputError:
        return None


def _written_in_history(work: Path, dag: Dag) -> list[Path]:
    """List the files that egopipe wrote for one result. An output that was edited since is left out."""
    patterns = {pattern for name, stage in STAGES.items() for pattern in (f"{name}.log", *stage.scraps)}
    files = {file for pattern in patterns for file in work.glob(pattern)}
    files |= {file for file in _files_under(work) if PARTIAL_NAME.fullmatch(file.name)}
    files |= set(written_snapshots(work, dag.digests))
    files &= set(_files_under(work))
    if not (receipt := read_receipt(work / RECEIPT)):
        return sorted(files)
    damaged = Artifact(receipt.recipe.stage, work, (), dag.digests).damaged(receipt, work)
    files = (files | {work / name for name in receipt.outputs}) - set(damaged)
    # The receipt is deleted last or kept, so that a later call still knows which files egopipe wrote.
    return [*sorted(files), *([] if any(map(Path.exists, damaged)) else [work / RECEIPT])]


def _unused_episodes(folder: Path, manifests: set[Path], named: NamedPaths) -> Iterator[Unused]:
    """Yield the stored episodes that none of these manifests lists."""
    try:
        used = {episode.path for path in manifests for episode in read_manifest(path).episodes}
    except InputError:
        return  # any episode may belong to a manifest that cannot be read
    yield from _partial_files(folder / EPISODES, named)
    for path in _own_entries(folder / EPISODES, named):
        name = f"{EPISODES}/{path.name}"
        if name not in used and (record := committed_record(folder, name)) and record.path == name:
            written = {path / file for file in record.files} - {path / METADATA}
            yield Unused(path, [*sorted(written & set(_files_under(path))), path / METADATA])


def _partial_files(folder: Path, named: NamedPaths) -> list[Unused]:
    """List what interrupted writes left in a folder."""
    partial_work = (path for path in _own_entries(folder, named) if PARTIAL_NAME.fullmatch(path.name))
    return [Unused(path, _files_under(path)) for path in partial_work]


def _own_entries(folder: Path, named: NamedPaths) -> list[Path]:
    """List a folder's entries, but for symbolic links and what the config names, which are the user's."""
    return [path for path in sorted(folder.glob("*")) if not path.is_symlink() and not named.covers(path)]


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [Path(parent, name) for parent, _, names in os.walk(path) for name in names]


def _remarks(unused: Unused) -> str:
    remarks = []
    if (unused.path / CHECKPOINTS).exists():
        remarks.append("an unfinished training that this config does not resume")
    if others := len(_files_under(unused.path)) - len(unused.files):
        remarks.append(f"but for {counted(others, 'file')} that egopipe did not write")
    return "".join(f" ({remark})" for remark in remarks)


def _delete(unused: Unused) -> None:
    for file in unused.files:
        file.unlink()
    for folder, _, _ in os.walk(unused.path, topdown=False):
        with suppress(OSError):  # it still holds something of the user's
            Path(folder).rmdir()


def _refuse(lock: Path) -> None:
    raise EgopipeError(
        f"A stage is running in {lock.parent}, so nothing was deleted. Try again when it ends."
    )
