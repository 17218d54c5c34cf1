"""Write a running training's model files and its record, and report how much disk they need."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import Diverged, InputError
from egopipe.base.files import size_text
from egopipe.base.hashes import sha256_of
from egopipe.base.text import counted
from egopipe.plan.steps import Build
from egopipe.policy.model_file import ModelFile, write_model_file
from egopipe.stages.train.catalog import timestamp, write_record
from egopipe.stages.train.joint_order import BY_NAME, matches_by_name
from egopipe.stages.train.origin import at_step, project_commit
from egopipe.stages.train.snapshots import note_snapshot, show_snapshots, snapshot_path
from egopipe.training.datasets import bodies
from egopipe.training.loop import TrainingLoop
from egopipe.training.parallel import gathered
from egopipe.training.trainer import Trainer


class ModelWriter:
    """Makes the model files of a running training, and keeps its record. Every rank makes each call."""

    def __init__(
        self,
        loop: TrainingLoop,
        build: Build,
        origin: Mapping[str, Any],
        earlier: Sequence[Mapping[str, Any]],
    ) -> None:
        self._trainer, self._build, self._origin, self._start = loop.trainer, build, origin, loop.steps_saved
        world = loop.trainer.world
        process = {
            "started": timestamp(),
            "device": world.device_name,
            "ranks": world.size,
            "precision": loop.trainer.named_precision,
            **project_commit(),
        }
        self._processes = [each for each in earlier if each["from_step"] < self._start]
        if any(dataset.robot.joint_order for dataset in loop.trainer.sets):
            process[BY_NAME] = True
            # Only the main rank has the earlier processes.
            if world.any(world.is_main and self._start > 0 and not matches_by_name(self._processes))[0]:
                raise InputError(
                    "An earlier release began this training with the joints of its start in the wrong "
                    "places. Train it anew with --force."
                )
        if self._start < loop.trainer.run.train.steps or not self._processes:
            self._processes += [
                {"from_step": step, "threads": count, **process} for step, count in loop.threads.items()
            ]

    def begin(self) -> None:
        if self._trainer.world.is_main:
            self.record()
            show_snapshots(self._build.work)
            _announce_the_disk_cost(self._trainer, self._start, self._build.work)

    def record(self, **facts: int) -> None:
        if self._trainer.world.is_main:
            write_record(self._build.work, self._build.recipe, attempts=self._processes, **facts)

    def snapshot(self, step: int) -> None:
        model = self.at(step)
        if self._trainer.world.is_main:
            write_snapshot(self._build.work, step, model)

    def at(self, step: int) -> ModelFile:
        trainer = self._trainer
        weights = gathered(trainer.model.state_dict(), trainer.world)
        for name, weight in trainer.model.named_parameters():
            if weight.requires_grad and name in weights:  # adamw8bit trains some in bfloat16
                weights[name] = weights[name].float()
        broken = [name for name, tensor in weights.items() if not tensor.isfinite().all()]
        if trainer.world.any(bool(broken))[0]:  # only the main rank has the weights
            last = "The last step" if step == trainer.run.train.steps else f"Step {step}"
            what = broken[0] if broken else "a weight"
            raise Diverged(f"{last} left {what} not finite, so no model is written. Lower train.lr.", step)
        compiled = {"compilation": trainer.compilation.summary()}
        return ModelFile(
            settings=trainer.run,
            robots=bodies(trainer.sets),
            state_dict=weights,
            ema=gathered(trainer.optimizer.average, trainer.world),
            assets=trainer.model.assets(),
            provenance=at_step(self._origin, step, self._processes) | compiled,
        )


def write_snapshot(work: Path, step: int, model: ModelFile) -> None:
    """Write a snapshot, unless the step already has one, which someone may have tried on a robot."""
    if not (path := snapshot_path(work, step)).exists():
        write_model_file(path, model)
        note_snapshot(work, step, sha256_of(path))
        console.record(f"step {step}: wrote a snapshot")
    show_snapshots(work)


def _announce_the_disk_cost(trainer: Trainer, start: int, work: Path) -> None:
    settings = trainer.run.train
    sizes = {name: each.numel() * each.element_size() for name, each in trainer.tensors().items()}
    checkpoint = sum(sizes.values())
    model = sum(size for name, size in sizes.items() if name.startswith(("model/", "ema/")))
    every = settings.snapshot_every
    snapshots = settings.steps // every - start // every if every else 0
    parts = [f"{counted(snapshots, 'snapshot')} of {size_text(model)} each"] if every else []
    parts.append(f"a model of {size_text(model)} with its copy in the history")
    parts.append(f"checkpoints of {size_text(checkpoint)}")
    checkpoints = settings.keep + 1
    if settings.extendable:
        parts[-1] += ", of which one stays so that the run can be extended"
        checkpoints += 1
    needed = (snapshots + 2) * model + checkpoints * checkpoint
    free = shutil.disk_usage(work).free
    console.notice(f"Disk: up to {size_text(needed)}, for {'; '.join(parts)}.")
    if needed > free:
        console.warn(
            f"Only {size_text(free)} is free in {work}. Make room, raise train.snapshot_every, or lower "
            "train.keep."
        )
