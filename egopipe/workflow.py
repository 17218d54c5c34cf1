"""What the Snakefile needs: the config, and a way to make Snakemake follow `Plan`.

Snakemake's own triggers miss a changed setting once `.snakemake/` is gone, and fire on a mere `touch`. So
each rule has one marker file as its only live input. It is made new if the step is stale and old if not.
"""

import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egopipe import console
from egopipe.config.layers import Layer
from egopipe.config.loading import load_config
from egopipe.config.yaml_text import typed_scalars
from egopipe.errors import EgopipeError
from egopipe.plan import Plan
from egopipe.steps import Step

_LONG_AGO = 86_400


class Pipeline:
    def __init__(self, config_files: Sequence[str | Path], overrides: Mapping[str, Any]) -> None:
        """Takes what Snakemake was given with `--configfile` and `--config`."""
        with _plain_errors():
            layers = [Layer("--config", typed_scalars(dict(overrides)))]
            self._loaded = load_config([Path(file) for file in config_files], overrides=layers)
        self.config, self.layout = self._loaded.config, self._loaded.layout
        self.plan = Plan(self.config, self.layout)
        self._markers: dict[str, str] = {}
        os.environ["EGOPIPE_PLAIN_PROGRESS"] = "1"

    def path(self, pattern: str) -> str:
        """A pattern under the results folder, whose own name may hold braces."""
        return f"{self.layout.root.as_posix().replace('{', '{{').replace('}', '}}')}/{pattern}"

    def command(self) -> list[str]:
        """egopipe in Snakemake's own environment, which need not be on the PATH."""
        return [sys.executable, "-m", "egopipe"]

    def config_option(self) -> str:
        return f"--config={self._loaded.snapshot()}"

    def needs(self, step: Callable[[], Step]) -> list[str]:
        """The outputs that must be current before the step runs."""
        with _plain_errors():
            return [str(needed.artifact.paths[0]) for needed in step().needs]

    def marker(self, step: Callable[[], Step]) -> str:
        with _plain_errors(), self.plan:
            chosen = step()
            if chosen.label not in self._markers:
                self._markers[chosen.label] = str(self._set_marker(chosen))
            return self._markers[chosen.label]

    def _set_marker(self, step: Step) -> Path:
        marker = self.layout.cache / "markers" / step.label.replace(" ", "-")
        marker.parent.mkdir(parents=True, exist_ok=True)
        if step.is_current():
            marker.touch()
            os.utime(marker, (_LONG_AGO, _LONG_AGO))
            return marker
        console.notice(f"{step.label}: {'; '.join(step.reasons())}")
        # New content, as Snakemake forgives a newer file whose checksum it knows.
        marker.write_text(uuid.uuid4().hex)
        for output in step.artifact.paths:
            if output.exists() and output.stat().st_mtime >= marker.stat().st_mtime:
                os.utime(output, (time.time(), marker.stat().st_mtime - 2))
        return marker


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
