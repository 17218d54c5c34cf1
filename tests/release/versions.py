"""Running the released code and today's code side by side, each in processes of its own."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.files import ROOT
from tests.support.once import built_once

COMMITS = {"0.1": "5dbeb8f", "0.2": "8e07e15"}

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Version:
    name: str
    tree: Path
    packages: tuple[Path, ...] = ()  # folders whose packages go before the installed ones

    def python(self, *arguments, cwd, status=0):
        path = os.pathsep.join(map(str, (self.tree, *self.packages)))
        # One thread and no GPU, so that equal code gives equal bits.
        env = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | env,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def egopipe(self, *arguments, cwd):
        """Returns all that the command printed."""
        done = self.python("-m", "egopipe", *arguments, cwd=cwd)
        return done.stdout + done.stderr

    def snakemake(self, *arguments, cwd):
        """Returns all that Snakemake and its jobs printed."""
        done = self.python("-m", "snakemake", "--cores", "1", *arguments, cwd=cwd)
        return done.stdout + done.stderr

    def script(self, name, *arguments, cwd):
        """Runs a file of `scripts/`, and returns the JSON on the last line of its output."""
        done = self.python(HERE / "scripts" / name, *arguments, cwd=cwd)
        return json.loads(done.stdout.splitlines()[-1])

    def checked(self, cwd):
        """Fails if an installed egopipe wins the import, which would compare one version with itself."""
        imported = self.python("-c", "import egopipe; print(egopipe.__file__)", cwd=cwd).stdout.strip()
        assert Path(imported) == self.tree / "egopipe/__init__.py"
        return self


def unpack_release(name, tmp_path_factory):
    def unpack(folder):
        archive = subprocess.run(["git", "-C", ROOT, "archive", COMMITS[name]], capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"These tests need the commit {COMMITS[name]}. git says: {archive.stderr.decode().strip()}\n"
                "Run them in a git clone with its history. In a shallow one, run `git fetch --unshallow`.",
                pytrace=False,
            )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            # Python before 3.11.4 has no filters, and later ones warn if none is chosen.
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(folder)

    tree = built_once(tmp_path_factory, f"release-{name}", unpack)
    return Version(name, tree).checked(tmp_path_factory.mktemp("empty"))
