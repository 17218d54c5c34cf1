"""The checkpoints that an unfinished run resumes from: folders of safetensors files, with checksums.

Each rank writes the rows that it holds, and reads those that it needs, so the number of ranks may change.
"""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError, check_format_version
from egopipe.base.files import PARTIAL_SUFFIX, read_json, sync, write_json, writing
from egopipe.base.hashes import sha256_of
from egopipe.layout import CHECKPOINTS
from egopipe.training.parallel import first_local_row, is_sharded, local_part
from egopipe.training.saved_steps import checkpoint_path, saved_steps
from egopipe.training.world import World

CHECKPOINT_FORMAT_VERSION = 1
OPTIONAL = "optional"  # the prefix of tensors that only some devices need, such as float16's loss scale
_INDEX = "index.json"
_BYTES_PER_FILE = 1 << 28  # no more than this, or one larger tensor, is copied to the host at a time


class Checkpoints:
    """Save, find and load the checkpoints of one training. Every rank must make each call."""

    def __init__(self, work: Path, keep: int, world: World) -> None:
        self._folder, self._keep, self._world = work / CHECKPOINTS, keep, world

    def path(self, step: int) -> Path:
        return checkpoint_path(self._folder, step)

    def resume_step(self) -> int | None:
        """Return the step to resume from, or None.

        Damaged and half-written checkpoints are deleted on the way.
        """
        return self._world.gather(self._newest_intact() if self._world.is_main else None)[0]

    def save(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        """Write a checkpoint atomically, and delete all but the newest `keep`."""
        scratch = self.path(step).with_suffix(PARTIAL_SUFFIX)
        scratch.mkdir(parents=True, exist_ok=True)
        own_files = {}
        for number, pieces in enumerate(self._own_pieces(tensors)):
            file = scratch / f"rank{self._world.rank}-{number}.safetensors"
            with writing(file):
                file.write_bytes(save(pieces))
                sync(file)
            own_files[file.name] = sha256_of(file)
        files = {
            name: digest for of_rank in self._world.gather(own_files) for name, digest in of_rank.items()
        }
        if self._world.is_main:
            write_json(scratch / _INDEX, {"format_version": CHECKPOINT_FORMAT_VERSION, "files": files})
            scratch.rename(self.path(step))
            for old in saved_steps(self._folder)[: -self._keep]:
                shutil.rmtree(self.path(old))

    @torch.no_grad()
    def load(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        """Copy a checkpoint into `tensors` in place, and raise if it does not match them."""
        unfilled = {name: local_part(tensor).numel() for name, tensor in tensors.items()}
        for path in sorted(self.path(step).glob("*.safetensors")):
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118
                    name, _, first_row = key.rpartition("@")
                    if name in tensors:
                        piece = file.get_tensor(key)
                        unfilled[name] -= self._copy_overlap(piece, int(first_row), tensors[name])
                    elif not name.startswith(f"{OPTIONAL}/"):
                        raise self._misfit(step, name)
        for name, count in unfilled.items():
            if count and not name.startswith(f"{OPTIONAL}/"):
                raise self._misfit(step, name)

    def _misfit(self, step: int, name: str) -> EgopipeError:
        return EgopipeError(
            f"{self.path(step)} does not fit this model, at {name}. Delete it to start over, and add --force "
            "if it was taken over from a shorter training."
        )

    def _own_pieces(self, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors that this rank writes, a file's worth at a time, keyed as `name@first_row`."""
        pieces: dict[str, Tensor] = {}
        size = 0
        for name, tensor in tensors.items():
            if is_sharded(tensor) or self._world.is_main:
                piece = local_part(tensor).detach().cpu().contiguous()
                pieces[f"{name}@{first_local_row(tensor, self._world)}"] = piece
                size += piece.nbytes
            if size >= _BYTES_PER_FILE:
                yield pieces
                pieces, size = {}, 0
        if pieces:
            yield pieces

    def _copy_overlap(self, piece: Tensor, piece_row: int, target: Tensor) -> int:
        """Copy the rows of `piece` that this rank holds, and return how many values those are."""
        own_row = first_local_row(target, self._world)
        piece, own = torch.atleast_1d(piece), torch.atleast_1d(local_part(target))
        first, end = max(piece_row, own_row), min(piece_row + len(piece), own_row + len(own))
        if end <= first:
            return 0
        return own[first - own_row : end - own_row].copy_(piece[first - piece_row : end - piece_row]).numel()

    def _newest_intact(self) -> int | None:
        for scratch in self._folder.glob(f"*{PARTIAL_SUFFIX}"):
            shutil.rmtree(scratch)
        for step in reversed(saved_steps(self._folder)):
            if is_intact(self.path(step)):
                return step
            console.warn(f"{self.path(step)} is damaged, so training resumes from before it.")
            shutil.rmtree(self.path(step))
        return None


def read_weights(checkpoint: Path, part: str) -> dict[str, Tensor]:
    """Read the whole tensors of the "model" or of its moving average, "ema", from any number of ranks."""
    pieces: dict[str, dict[int, Tensor]] = {}
    for path in checkpoint.glob("*.safetensors"):
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118
                name, _, first_row = key.rpartition("@")
                if name.startswith(f"{part}/"):
                    rows, piece = pieces.setdefault(name.removeprefix(f"{part}/"), {}), file.get_tensor(key)
                    if piece.numel() or not rows:
                        rows[int(first_row)] = piece
    return {
        name: torch.cat([rows[row] for row in sorted(rows)]) if len(rows) > 1 else rows[0]
        for name, rows in pieces.items()
    }


def is_intact(folder: Path) -> bool:
    """Return whether a checkpoint has its index, and every file matches its checksum."""
    try:
        index = read_json(folder / _INDEX, "")
        version, files = index["format_version"], index["files"]
    except (InputError, KeyError, TypeError):
        return False
    check_format_version(version, CHECKPOINT_FORMAT_VERSION, folder)
    return all(
        (folder / name).is_file() and sha256_of(folder / name) == digest for name, digest in files.items()
    )
