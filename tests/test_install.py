"""A wheel and a git URL, each installed into a new environment, run the main job in an empty folder."""

import os
import shutil
import subprocess

import pytest
import torch

from tests.support.files import ROOT

pytestmark = pytest.mark.install


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("version", "way"), [("3.11", "wheel"), ("3.12", "git")])
def test_an_installed_egopipe_runs_the_main_job(tmp_path, version, way):
    python = os.environ.get(f"EGOPIPE_PYTHON_{version.replace('.', '')}") or shutil.which(f"python{version}")
    if python is None:
        pytest.skip(f"there is no python{version}")
    programs, folder = tmp_path / "environment/bin", tmp_path / "my project"
    run(python, "-m", "venv", programs.parent)
    if way == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+{ROOT.as_uri()}"
    try:
        run(programs / "pip", "install", package)
        folder.mkdir()
        run(programs / "egopipe", "init", cwd=folder)
        run(programs / "snakemake", "--cores", "8", "results/pi05/model.ckpt", cwd=folder)
        assert any(programs.parent.glob("lib/*/site-packages/egopipe/py.typed"))
        for extra in ("cuda12", "cuda13"):
            name = f"{package}[{extra}]" if way == "wheel" else f"egopipe[{extra}] @ {package}"
            assert f"jax-{extra}-plugin" in run(programs / "pip", "install", "--dry-run", name).replace(
                "_", "-"
            )
    finally:
        shutil.rmtree(programs.parent)  # several GB
    model = torch.load(folder / "results/pi05/model.ckpt", weights_only=True)
    assert model["provenance"]["python"].startswith(version)
