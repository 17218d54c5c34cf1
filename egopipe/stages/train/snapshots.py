"""Keep snapshots in their training's folder of the history, and link `R/snapshots` to that folder.

A second copy, as other outputs get, would double what is by far the largest use of the disk.
"""

import json
import re
from itertools import count
from pathlib import Path

from egopipe.base import console
from egopipe.base.files import is_locked, link, partial_name, write_json
from egopipe.base.hashes import FileDigests
from egopipe.layout import HISTORY, SNAPSHOTS
from egopipe.stages.train.catalog import RUNNING

_DIGESTS = ".written.json"  # by which `clean` knows a snapshot from a file of the user's


def snapshot_path(work: Path, step: int) -> Path:
    return work / SNAPSHOTS / f"step-{step}.ckpt"


def snapshots_in(work: Path) -> dict[int, Path]:
    found = (re.fullmatch(r"step-([1-9][0-9]*)\.ckpt", path.name) for path in (work / SNAPSHOTS).glob("*"))
    return {step: snapshot_path(work, step) for step in sorted(int(each[1]) for each in found if each)}


def note_snapshot(work: Path, step: int, digest: str) -> None:
    write_json(work / SNAPSHOTS / _DIGESTS, _written(work) | {snapshot_path(work, step).name: digest})


def written_snapshots(work: Path, digests: FileDigests) -> list[Path]:
    """Return the files in a training's `snapshots/` that are still as egopipe wrote them."""
    known = _written(work)
    own = [path for path in snapshots_in(work).values() if known.get(path.name) == digests.of_file(path)]
    return [*own, work / SNAPSHOTS / _DIGESTS] if known else []


def inherit_snapshots(earlier: Path, work: Path, last_step: int) -> None:
    """Link an earlier training's snapshots, up to `last_step`, into the training that resumes from it."""
    known = _written(earlier)
    for step, path in snapshots_in(earlier).items():
        if step <= last_step and path.name in known and not snapshot_path(work, step).exists():
            link(path, snapshot_path(work, step))
            note_snapshot(work, step, known[path.name])


def linked_training(folder: Path) -> Path | None:
    """Return the history folder that a run's `snapshots` link points into, or None."""
    if not (folder / SNAPSHOTS).is_symlink():
        return None
    parts = (folder / SNAPSHOTS).readlink().parts
    return folder / HISTORY / parts[1] if parts[::2] == (HISTORY, SNAPSHOTS) and len(parts) == 3 else None


def show_snapshots(work: Path) -> None:
    """Make `R/snapshots` show those of this training and of no other, unless another is running."""
    folder, has_some = work.parent.parent, (work / SNAPSHOTS).is_dir()
    shown, earlier = folder / SNAPSHOTS, linked_training(folder)
    if earlier == work and has_some:
        return
    if earlier:
        if earlier != work and is_locked(earlier / RUNNING):
            return
        shown.unlink(missing_ok=True)
        if snapshots_in(earlier):
            console.notice(f"The snapshots of the earlier training are kept in {earlier / SNAPSHOTS}.")
    if not has_some:
        return
    if shown.exists() or shown.is_symlink():
        names = (folder / f"{SNAPSHOTS}.kept-{number}" for number in count(1))
        aside = shown.rename(next(name for name in names if not (name.exists() or name.is_symlink())))
        console.warn(f"{shown} is not the link that egopipe makes there. It is kept as {aside}.")
    try:
        (scratch := partial_name(shown)).symlink_to(Path(HISTORY, work.name, SNAPSHOTS))
    except OSError:  # as on exFAT
        console.notice(f"{shown} cannot be made a link here. The snapshots are in {work / SNAPSHOTS}.")
    else:
        scratch.replace(shown)


def warn_of_a_moving_start(init_from: str | None) -> None:
    """Warn if `init_from` goes through a `snapshots` link, whose target changes when that run retrains."""
    file = Path(init_from or "").expanduser()
    if file.parent.name == SNAPSHOTS and (work := linked_training(file.parent.parent)):
        console.warn(
            f"init_from: {file} will be another model once that run trains anew. To keep to this one, name "
            f"{work / SNAPSHOTS / file.name}."
        )


def _written(work: Path) -> dict[str, str]:
    try:
        return dict(json.loads((work / SNAPSHOTS / _DIGESTS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
