"""What the Snakefile needs: the config, and a way to make Snakemake follow `Plan`.

Snakemake's own triggers miss a changed setting once `.snakemake/` is gone, and fire on a mere `touch`. So
each rule has a marker file among its inputs, which is made new if the step is stale and old if not.
"""

import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from egopipe.base import console
from egopipe.base.errors import EgopipeError
from egopipe.base.gpus import CLAIM_VARIABLE
from egopipe.config.layers import Layer
from egopipe.config.loading import load_config
from egopipe.config.yaml_text import typed_scalars
from egopipe.plan.steps import Step
from egopipe.stages.project import Plan

_LONG_AGO = 86_400
_SUBMITTED_CONFIG = "EGOPIPE_SUBMITTED_CONFIG"


class Pipeline:
    def __init__(self, config_files: Sequence[str | Path], overrides: Mapping[str, Any]) -> None:
        """Takes what Snakemake was given with `--configfile` and `--config`."""
        with _plain_errors():
            layers = [Layer("--config", typed_scalars(dict(overrides)))]
            self.loaded = load_config([Path(file) for file in config_files], overrides=layers)
        self.config, self.layout = self.loaded.config, self.loaded.layout
        self.plan = Plan(self.config, self.layout)
        self._stale: dict[str, bool] = {}
        self._markers: dict[str, str] = {}
        os.environ["EGOPIPE_PLAIN_PROGRESS"] = "1"
        os.environ[_SUBMITTED_CONFIG] = str(self.loaded.snapshot())

    @classmethod
    def as_submitted(cls) -> Self:
        """In a cluster job: the config as it was when Snakemake started, whatever was edited since."""
        # The local rules have done the downloads, and without a network each check for updates would hang.
        os.environ.setdefault("HF_HUB_OFFLINE", "1")
        return cls([os.environ[_SUBMITTED_CONFIG]], {})

    def path(self, pattern: str) -> str:
        """A pattern under the results folder, whose own name may hold braces."""
        return f"{self.layout.root.as_posix().replace('{', '{{').replace('}', '}}')}/{pattern}"

    def command(self, gpus: int = 0) -> list[str]:
        """egopipe in Snakemake's own environment, which need not be on the PATH.

        It replaces the shell, whose death at a SIGTERM would end the job before training had saved.
        """
        claim = ["env", f"{CLAIM_VARIABLE}={gpus}"] if gpus else []
        return ["exec", *claim, sys.executable, "-m", "egopipe"]

    def config_option(self) -> str:
        return f"--config={self.loaded.snapshot()}"

    def is_stale(self, step: Callable[[], Step]) -> bool:
        """Decided once for each call of Snakemake, so that all its jobs see the same answer."""
        with _plain_errors(), self.plan:
            chosen = step()
            if chosen.label not in self._stale:
                self._stale[chosen.label] = not chosen.is_current()
            return self._stale[chosen.label]

    def needs(self, step: Callable[[], Step]) -> dict[str, bool]:
        """An output of each step upstream, with whether the step is stale along with it."""
        is_stale = self.is_stale(step)
        return {
            str(needed.artifact.paths[0]): is_stale and self.is_stale(partial(_itself, needed))
            for needed in _upstream(step())
        }

    def marker(self, step: Callable[[], Step]) -> str:
        is_stale, chosen = self.is_stale(step), step()
        if chosen.label not in self._markers:
            self._markers[chosen.label] = str(self._set_marker(chosen, is_stale))
        return self._markers[chosen.label]

    def dataset_download(self, dataset: str) -> list[str]:
        is_remote = self.config.dataset(dataset).source.startswith("hf://")
        return [self._flag(f"data/{dataset}/fetched")] if is_remote else []

    def conversion_flags(self, dataset: str) -> list[str]:
        jobs = self.config.dataset(dataset).conversion_jobs
        parts = [self._flag(f"data/{dataset}/part-{part}") for part in range(jobs) if jobs > 1]
        return parts or self.dataset_download(dataset)

    def model_download(self, run: str) -> list[str]:
        return [self._flag(f"{run}/fetched")] if self.config.run(run).model.hub_names() else []

    def _flag(self, name: str) -> str:
        return str(self.layout.cache / "flags" / name)

    def _set_marker(self, step: Step, is_stale: bool) -> Path:
        # Alone in its folder, since Snakemake lists a folder once and misses the files that come later.
        marker = self.layout.cache / "steps" / step.label.replace(" ", "-") / "marker"
        marker.parent.mkdir(parents=True, exist_ok=True)
        if not is_stale:
            marker.touch()
            os.utime(marker, (_LONG_AGO, _LONG_AGO))
            return marker
        console.notice(f"{step.label}: {'; '.join(step.reasons())}")
        step.artifact.keep_altered()  # Snakemake is about to delete the outputs
        # New content, as Snakemake forgives a newer file whose checksum it knows.
        marker.write_text(uuid.uuid4().hex)
        for output in step.artifact.paths:
            if output.exists() and output.stat().st_mtime >= marker.stat().st_mtime:
                os.utime(output, (time.time(), marker.stat().st_mtime - 2))
        return marker


def _itself(step: Step) -> Step:
    return step


def _upstream(step: Step) -> list[Step]:
    found = {each.label: each for needed in step.needs for each in (needed, *_upstream(needed))}
    return list(found.values())


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Snakemake would bury the message in a traceback and exit with 1. It holds no lock at this point."""
    try:
        yield
    except EgopipeError as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        console.notice(f"Error: {error}")
        os._exit(error.exit_status)
