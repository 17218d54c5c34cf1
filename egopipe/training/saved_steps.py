"""Finding checkpoint folders and giving them a second home, without torch."""

import shutil
from contextlib import suppress
from pathlib import Path

from egopipe.base.files import PARTIAL_SUFFIX, link


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-" + "[0-9]" * 9))


def link_checkpoint(source: Path, folder: Path) -> None:
    """Put a checkpoint into another folder too, whole or not at all. That takes no more of the disk."""
    target = folder / source.name
    shutil.rmtree(scratch := target.with_suffix(PARTIAL_SUFFIX), ignore_errors=True)
    for file in source.iterdir():
        link(file, scratch / file.name)
    shutil.rmtree(target, ignore_errors=True)
    scratch.rename(target)


def drop_checkpoints(folder: Path) -> None:
    for step in saved_steps(folder):
        shutil.rmtree(checkpoint_path(folder, step), ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()
