"""The training loop: steps, logs, checkpoints and resumption."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from egopipe.base import console
from egopipe.base.errors import Diverged, EgopipeError
from egopipe.config.runs import RunConfig
from egopipe.layout import EXTENSION, METRICS
from egopipe.training.checkpoints import Checkpoints
from egopipe.training.datasets import TrainingSet
from egopipe.training.metrics import Logger, MetricsFile, open_loggers
from egopipe.training.saved_steps import link_checkpoint
from egopipe.training.schedule import branch_step
from egopipe.training.step_record import StepRecord
from egopipe.training.stopping import StopRequest, stop_on_signals
from egopipe.training.trainer import Trainer
from egopipe.training.world import World

_LONGEST_DEFAULT_EVAL_INTERVAL = 1000


class TrainingLoop:
    """Train in the folder `work`, resuming from the newest intact checkpoint there.

    Args:
        label: Names the training in messages.
        run: The run's config.
        sets: Its datasets.
        world: This process's device and rank.
        work: The folder for checkpoints and metrics.
        threads: The number of CPU threads for torch, from step 0 and from each step at which it changes.
    """

    def __init__(
        self,
        label: str,
        run: RunConfig,
        sets: Sequence[TrainingSet],
        world: World,
        work: Path,
        threads: Mapping[int, int],
    ) -> None:
        self._label, self._settings, self._world, self._work = label, run.train, world, work
        self._checkpoints = Checkpoints(work, run.train.keep, world)
        self._saved_step = self._checkpoints.resume_step()
        start = self.steps_saved
        self.threads = {max(step, start): count for step, count in sorted(threads.items())}
        torch.set_num_threads(self.threads[start])
        self.trainer = Trainer(run, sets, world, load_weights=self._saved_step is None)
        if self._saved_step is not None:
            self.trainer.restore(self._checkpoints, self._saved_step)
            console.notice(f"{label}: resuming from step {self._saved_step}.")
        self._metrics = MetricsFile(work / METRICS, self._saved_step) if world.is_main else None
        self._branch_step = branch_step(run.train) if run.train.extendable else None
        self._loggers: list[Logger] = []
        self._unread: list[StepRecord] = []
        self._latest: dict[str, float] = {}
        self._saved_at = time.monotonic()

    @property
    def steps_saved(self) -> int:
        return self._saved_step or 0

    def run(self, snapshot: Callable[[int], None]) -> None:
        """Train to the last step. Every rank calls `snapshot` at each step where a snapshot is due."""
        start, steps, self._snapshot = self.steps_saved, self._settings.steps, snapshot
        self._keep_for_extension()
        names = self._settings.loggers if self._world.is_main else ()
        settings = self.trainer.run.model_dump(mode="json")
        with (
            open_loggers(names, self._work, settings, start + 1 if start else 0) as self._loggers,
            stop_on_signals(stop_with_parent=self._world.size > 1) as stop,
            closing(self.trainer.inputs(start, steps)) as inputs,
        ):
            if start == 0:
                self._write([{"step": 0, "heldout_loss": self.trainer.held_out_loss()}])
            with console.progress(self._label, steps, "steps", start) as advance:
                for done in range(start, steps):
                    if done in self.threads:
                        torch.set_num_threads(self.threads[done])
                    self._unread.append(self.trainer.take_step(done, inputs))
                    self._after_step(done + 1, stop)
                    advance(
                        1, ", ".join(f"{name} {value:.4g}" for name, value in self._latest.items()) or None
                    )

    def _after_step(self, step: int, stop: StopRequest) -> None:
        """Evaluate, log, snapshot, save and stop, as far as each is due after this step."""
        settings, is_last = self._settings, step == self._settings.steps
        overdue = time.monotonic() - self._saved_at >= 60 * settings.save_minutes
        stops, overdue = self._world.any(stop.requested, overdue)
        eval_every = settings.eval_every or min(_LONGEST_DEFAULT_EVAL_INTERVAL, max(1, settings.steps // 5))
        evaluates = is_last or step % eval_every == 0
        saves = stops or overdue or is_last or step % settings.save_every == 0 or step == self._branch_step
        snapshots = settings.snapshot_every is not None and step % settings.snapshot_every == 0
        if evaluates or saves or snapshots or step % settings.log_every == 0:
            rows, self._unread = self.trainer.read(self._unread), []
            if evaluates:
                rows[-1]["heldout_loss"] = self.trainer.held_out_loss()
            self._write(rows)
        stop.saving = saves or snapshots
        if snapshots:  # before saving, since a training that resumes from this step would not repeat it
            self._snapshot(step)
        if saves:
            self._save(step)
        stop.saving = False
        if stops and not is_last:
            raise EgopipeError(
                f"Stopped at step {step} of {settings.steps}, and saved. The same command resumes."
            )

    def _save(self, step: int) -> None:
        if self._metrics:
            self._metrics.sync()
        self._checkpoints.save(step, self.trainer.tensors())
        self._saved_step, self._saved_at = step, time.monotonic()
        self._keep_for_extension()

    def _keep_for_extension(self) -> None:
        """Keep the checkpoint from which a longer training would resume, if it is the one just saved."""
        if self._saved_step and self._saved_step == self._branch_step and self._world.is_main:
            link_checkpoint(self._checkpoints.path(self._saved_step), self._work / EXTENSION)

    def _write(self, rows: list[dict[str, Any]]) -> None:
        """Log the rows, and raise `Diverged` at the first that is not finite, before anything is saved."""
        if self._metrics:
            self._metrics.write(rows)
        for row in rows:
            values = {name: value for name, value in row.items() if name != "step" and value is not None}
            if "heldout_loss" in values or row is rows[-1]:
                console.record(f"step {row['step']}: " + ", ".join(f"{k} {v:.4g}" for k, v in values.items()))
            for logger in self._loggers:
                logger(row["step"], values)
            self._latest |= {name: values[name] for name in ("loss", "heldout_loss") if name in values}
            for name, value in values.items():
                if not math.isfinite(value):
                    raise Diverged(self._divergence(name, value, row["step"]), row["step"])

    def _divergence(self, name: str, value: float, step: int) -> str:
        kept = "No checkpoint had been written yet."
        if self._saved_step is not None:
            kept = f"The last good checkpoint is {self._checkpoints.path(self._saved_step)}."
        return (
            f"{self._label}: {name} is {value}, which is not finite, at step {step}. {kept} "
            f"The steps are in {self._work / METRICS}. Lower train.lr, or look for wild values in the "
            "dataset's report."
        )
