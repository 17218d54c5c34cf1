"""List checkpoints and hard-link them into another folder. Does not import torch."""

import shutil
from contextlib import suppress
from pathlib import Path

from egopipe.base.files import PARTIAL_SUFFIX, link


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


def saved_steps(folder: Path) -> list[int]:
    """Return the steps of the checkpoints in a folder, in ascending order."""
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-" + "[0-9]" * 9))


def link_checkpoint(source: Path, folder: Path) -> None:
    """Hard-link a checkpoint into another folder, atomically. That takes no more disk space."""
    target = folder / source.name
    shutil.rmtree(scratch := target.with_suffix(PARTIAL_SUFFIX), ignore_errors=True)
    for file in source.iterdir():
        link(file, scratch / file.name)
    shutil.rmtree(target, ignore_errors=True)
    scratch.rename(target)


def drop_checkpoints(folder: Path) -> None:
    """Delete a folder's checkpoints, and the folder if nothing else is in it."""
    for step in saved_steps(folder):
        shutil.rmtree(checkpoint_path(folder, step), ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()
