"""`Project`, which drives a project from a script or a notebook.

Each call runs the ordinary command in a process of its own. So it sees every edit to the config and to a
model's code, frees the GPU afterwards, and leaves the caller's folder, signals and event loop alone.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from egopipe.base.addresses import is_remote
from egopipe.base.errors import InputError
from egopipe.base.files import read_json, write_json
from egopipe.base.hashes import FileDigests
from egopipe.base.processes import child_error
from egopipe.config import own_models
from egopipe.config.layers import PROJECT_CONFIG, enclosing_project
from egopipe.layout import METRICS, MODEL, Layout
from egopipe.plan.artifacts import Artifact
from egopipe.stages.table import STAGES

if TYPE_CHECKING:
    from egopipe.policy.inference import Policy


class Project:
    """A project's folder. Its methods make a step current, with all that it needs, as the commands do.

    They print the command's output, and raise `InputError` or `EgopipeError` with its message. An interrupt
    lets a training save, and the same call resumes it.

    Args:
        folder: The default is the working folder, or the project above it.
        settings: Dotted keys and their values, as for `--set`, such as `{"runs.compact.train.lr": 3e-4}`.
        config: One or more files, as for `--config`.
        threads: The cores to use. The default is all.

    Paths in `settings` and `config` start from the project's folder, as those in its config do.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        config: str | Path | Sequence[str | Path] = (),
        threads: int | None = None,
    ) -> None:
        self.folder = Path(folder or enclosing_project([]) or ".").expanduser().resolve()
        self.settings, self.threads = dict(settings or {}), threads
        self.config = [str(each) for each in ([config] if isinstance(config, str | Path) else config)]
        if not (self.folder.is_dir() and (self.config or (self.folder / PROJECT_CONFIG).is_file())):
            raise InputError(
                f"{self.folder} has no {PROJECT_CONFIG}. Name a project's folder, or start one with "
                "Project.create(folder, source)."
            )

    def __repr__(self) -> str:
        return f"Project({str(self.folder)!r})"

    @classmethod
    def create(cls, folder: str | Path, source: str | Path | None = None) -> Self:
        """Start a project, as `egopipe init` does, and open it."""
        _in_a_child(["init", *_flags(source=source), "--", str(folder)], Path.cwd())
        return cls(folder)

    def convert(self, dataset: str, *, force: bool = False) -> Path:
        """Convert a dataset, and return its store's folder, for `open_store` and the loaders."""
        return self._call("convert", dataset=dataset, force=force)[0].dataset(dataset)

    def train(self, run: str, *, force: bool = False) -> Path:
        """Train a run, and return its model file in the history, which later trainings leave as it is."""
        return _kept("train", self._call("train", run=run, force=force)[0].run(run)) / MODEL

    def metrics(self, run: str) -> pd.DataFrame:
        """Return a run's losses and timings, by step."""
        return pd.read_csv(self.train(run).with_name(METRICS), index_col="step")

    def evaluate(self, run: str, *, force: bool = False) -> pd.DataFrame:
        """Return the action error on each held-out episode, with a column for the policy and each baseline.

        `attrs` holds all of `eval.json`.
        """
        result = self._result("evaluate", run, force=force)
        rows = [
            {"dataset": name, "episode": episode}
            | {actor: errors["per_episode"][number] for actor, errors in scores["errors"].items()}
            for name, scores in result["datasets"].items()
            for number, episode in enumerate(scores["episodes"])
        ]
        return _table(rows, result)

    def rollout(
        self,
        run: str,
        *,
        env: str | None = None,
        episodes: int | None = None,
        seed: int | None = None,
        force: bool = False,
    ) -> pd.DataFrame:
        """Run the policy in a simulator, and return a row for each episode. `attrs` holds `rollout.json`."""
        result = self._result("rollout", run, env=env, episodes=episodes, seed=seed, force=force)
        return _table(result["episodes"], result)

    def export(self, run: str, out: str | Path, format: str = "egopipe") -> Path | str:
        """Export a run's model to a folder or an address, and return that."""
        place = out if is_remote(out) else Path(out).expanduser().absolute()
        self._call("export", run=run, out=place, format=format)
        return place

    def policy(self, run: str, **options: Any) -> "Policy":
        """Load a run's model into this process. It takes the options of `load_policy`."""
        from egopipe.policy import load_policy

        layout, files = self._call("train", run=run)
        own_models.load(files)
        return load_policy(_kept("train", layout.run(run)) / MODEL, **options)

    def runs(self) -> pd.DataFrame:
        """Return a row for each training, past or present, as `egopipe runs --json` lists them."""
        from egopipe.commands.runs import entries

        return pd.DataFrame(entries(self._call(None)[0].root))

    def _result(self, stage: str, run: str, **options: Any) -> Any:
        folder = _kept(stage, self._call(stage, run=run, **options)[0].run(run))
        return read_json(folder / STAGES[stage].outputs[0], "Call it again.")

    def _call(self, command: str | None, **options: Any) -> tuple[Layout, list[Path]]:
        """Run a command, or only load the config. Returns the results folder and the config's `models`."""
        assignments = [
            f"{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"
            for key, value in self.settings.items()
        ]
        shared = [*(f"--config={each}" for each in self.config), *(f"--set={each}" for each in assignments)]
        arguments = [command, *_flags(**options, threads=self.threads), *shared] if command else []
        names = {"run": options.get("run"), "dataset": options.get("dataset")}
        answer = _in_a_child(
            arguments, self.folder, {"config": self.config, "assignments": assignments, **names}
        )
        files = [self.folder / Path(each).expanduser() for each in answer["models"]]
        return Layout(self.folder / answer["results"]), files


def _plain(value: Any) -> Any:
    """Turn a path, or NumPy's numbers and arrays, into what JSON can hold."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _flags(**options: Any) -> list[str]:
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def _kept(stage: str, folder: Path) -> Path:
    """Return the history's folder of a step's published result."""
    artifact = Artifact(stage, folder, STAGES[stage].outputs, FileDigests())
    receipt = artifact.published()
    assert receipt, "the command has just published it"
    return artifact.history(receipt.recipe)


def _table(rows: list[dict[str, Any]], result: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table.attrs.update(result)
    return table


def _in_a_child(arguments: list[str], folder: Path, project: dict[str, Any] | None = None) -> dict[str, Any]:
    """Run a command in a folder, and print its output as it comes. Returns the answer of `cli.child`."""
    with tempfile.TemporaryDirectory() as scratch:
        write_json(request := Path(scratch, "request.json"), {"arguments": arguments, "project": project})
        # A notebook sets MPLBACKEND to a backend that needs its kernel.
        variables = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "MPLBACKEND": "agg"}
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "egopipe.cli.child", request],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            process_group=0,  # so that an interrupt reaches it once, from here
        ) as child:
            last_lines = _follow(child)
        file = request.with_name("answer.json")
        answer: dict[str, Any] = (
            json.loads(file.read_bytes()) if file.exists() else {"status": child.returncode or 1}
        )
    if status := answer["status"]:
        raise child_error(status, answer.get("error") or f"egopipe ended with status {status}:\n{last_lines}")
    return answer


def _follow(child: subprocess.Popen[str]) -> str:
    """Print a child's output until it ends, and return the last lines.

    An interrupt is passed on, and raised once the child has saved. A second one kills it.
    """
    last_lines: deque[str] = deque(maxlen=5)

    def show_all() -> None:
        for line in child.stdout or ():
            print(line, end="", flush=True)
            last_lines.append(line)
        child.wait()

    try:
        show_all()
    except KeyboardInterrupt:
        child.send_signal(signal.SIGINT)
        show_all()
        raise
    finally:
        if child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return "".join(last_lines).strip()
