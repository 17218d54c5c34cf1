"""A small project on disk, driven through the real commands."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import pytest
import yaml

from egopipe.cli import main
from egopipe.commands.init import init_project
from tests.support.lerobot import write_lerobot

LENGTHS = (9, 8, 7, 9)  # the hash holds out episode 1
CONFIG = {
    "datasets": {"coded": {"source": "recordings/coded", "actions": {"horizon": 4}}},
    "runs": {
        "pi05": {
            "datasets": {"coded": 1.0},
            "model": {"name": "pi05", "size": "tiny"},
            "train": {"steps": 3, "batch_size": 4, "lr": 1e-3, "eval_samples": 4, "eval_every": 1000},
        },
        "hpt": {
            "datasets": {"coded": 1.0},
            "model": {"name": "hpt", "size": "tiny"},
            "train": {"steps": 3, "batch_size": 4, "lr": 1e-3, "eval_samples": 4, "eval_every": 1000},
        },
    },
}
MODEL = "results/pi05/model.ckpt"
SMALL = {
    "datasets": "coded",
    "model": {"name": "compact", "image_size": 16, "channels": 4, "keypoints": 2, "width": 32, "depth": 1},
    "train": {
        "steps": 10,
        "batch_size": 4,
        "warmup_steps": 2,
        "eval_samples": 4,
        "eval_every": 5,
        "ema": 0.9,
    },
    "evaluate": {"samples": 8},
}


class Project:
    def __init__(self, root):
        self.root = Path(root)
        self.config = self.root / "config/config.yaml"
        self.source = self.root / "recordings/coded"

    @classmethod
    def create(cls, root):
        project = cls(root)
        init_project(project.root, None)
        project.config.write_text(yaml.safe_dump(CONFIG))
        write_lerobot(project.source, LENGTHS)
        return project

    def copy(self, root):
        """Copy the project as a careless user would: with new file times, and without hard links."""
        shutil.copytree(self.root, root, copy_function=shutil.copy)
        return Project(root)

    def edit(self, dotted, value):
        values = node = yaml.safe_load(self.config.read_text())
        *headings, key = dotted.split(".")
        for heading in headings:
            node = node.setdefault(heading, {})
        node[key] = value
        self.config.write_text(yaml.safe_dump(values))

    def call(self, *arguments):
        """Run a command in this process, which saves importing torch again. Returns its exit status."""
        with chdir(self.root), pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        return exited.value.code

    def say(self, *arguments, status=0, folder="."):
        """Run a command in this process, and return all that it printed. A None `status` allows any."""
        with chdir(self.root / folder), redirect_stdout(printed := StringIO()), redirect_stderr(printed):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as exited:
                self.status = exited.code
        assert status in (None, self.status), printed.getvalue()
        return printed.getvalue()

    def run(self, module, *arguments, status=0, env=None):
        """Run a command in a process of its own, and return all that it printed."""
        with self.start(module, *arguments, env=env) as process:
            output, _ = process.communicate(timeout=600)
        assert process.returncode == status, output
        return output

    @contextmanager
    def start(self, module, *arguments, env=None):
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def snakemake(self, *arguments, target=MODEL, status=0):
        return self.run("snakemake", "--cores", "1", target, *arguments, status=status)

    def scheduled(self, *arguments):
        """Return the rules that Snakemake would run."""
        return rules_in(self.snakemake(*arguments, "--dry-run"))

    def finished_work(self):
        """Map each piece of finished work to a file time that changes if it is ever computed again."""
        marks = [
            *self.root.glob("results/**/history/*/receipt.json"),
            *self.root.glob("results/data/*/episodes/*.zarr/zarr.json"),
        ]
        return {path.parent.relative_to(self.root): path.stat().st_mtime_ns for path in marks}


def rules_in(output):
    return set(re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE))


def wait_until(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
