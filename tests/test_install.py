"""A wheel, a git URL and the client, each installed into a new environment, do their jobs."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from egopipe import load_policy
from tests.support import buckets
from tests.support.converting import convert
from tests.support.files import ROOT
from tests.support.projects import Project
from tests.support.rollouts import toy_robot, write_toy_model
from tests.support.serving import serving

pytestmark = pytest.mark.install

CONSTRAINTS = ROOT / "constraints.txt"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), **options, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def new_environment(folder, version):
    """Return the folder of its programs. uv finds that version of Python, or downloads it."""
    uv("venv", "--no-project", "--seed", "--python", version, folder)
    return folder / "bin"


@pytest.mark.parametrize(("version", "way"), [("3.11", "wheel"), ("3.12", "git")])
def test_an_installed_egopipe_runs_the_main_job(tmp_path, version, way):
    """The wheel gets the versions that pip chooses for a user, and the git URL gets the tested ones."""
    programs, folder = new_environment(tmp_path / "environment", version), tmp_path / "my project"
    if way == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+{ROOT.as_uri()}"
    try:
        if way == "wheel":
            run(programs / "pip", "install", "--no-compile", package)
        else:
            uv("pip", "install", "--python", programs.parent, "--constraint", CONSTRAINTS, package)
        folder.mkdir()
        run(programs / "egopipe", "init", cwd=folder)
        run(programs / "snakemake", "--cores", "8", "results/pi05/model.ckpt", cwd=folder)
        assert any(programs.parent.glob("lib/*/site-packages/egopipe/py.typed"))
        for extra in ("cuda12", "cuda13"):
            name = f"{package}[{extra}]" if way == "wheel" else f"egopipe[{extra}] @ {package}"
            assert f"jax-{extra}-plugin" in uv(
                "pip", "install", "--python", programs.parent, "--dry-run", name
            )
    finally:
        shutil.rmtree(programs.parent)  # several GB
    model = torch.load(folder / "results/pi05/model.ckpt", weights_only=True)
    assert model["provenance"]["python"].startswith(version)


@pytest.mark.parametrize("version", ["3.11.2", "3.13"])  # the first is Debian 12's
def test_the_tested_versions_exist_for_the_oldest_and_the_newest_python(version):
    """`make install` gives pip these constraints."""
    options = ["--python-version", version, "--constraint", CONSTRAINTS, "--extra", "dev"]
    assert "\ntorch==" in uv("pip", "compile", *options, ROOT / "pyproject.toml")


IN_A_NOTEBOOK = """
import sys
import numpy as np
import egopipe, egopipe_client.local

site, address = sys.argv[1:]
assert egopipe.__file__.startswith(site) and egopipe_client.__file__.startswith(site)
project = egopipe.Project("lab")
episode = egopipe.open_store(project.convert("coded")).episodes[0]
project.export("mine", f"{address}/model")
folder = project.export("mine", "exported", "onnx")

policy = project.policy("mine")
images = {camera: episode.frames(camera, [0])[0] for camera in episode.cameras}
seen = policy.with_past([{"state": episode.state[0], "images": images, "prompt": episode.tasks[0]}])
for other in egopipe.load_policy(f"{address}/model"), egopipe_client.local.LocalPolicy(folder):
    np.testing.assert_allclose(other.infer(seen)["actions"], policy.infer(seen)["actions"], atol=1e-3)
"""
TRACEABLE = """
    @property
    def capabilities(self):
        from egopipe import Capabilities

        return Capabilities(exports_onnx=True)
"""


def test_the_wheels_take_an_own_model_from_a_bucket_to_onnx(tmp_path, monkeypatch):
    """Only the two wheels are new. What they need comes from this environment."""
    uv("pip", "install", "--no-deps", "--target", site := tmp_path / "site", ROOT, ROOT / "client")
    lab, toy = Project.create(tmp_path / "lab"), ROOT / "tests/plugin/egopipe_toy"
    settings = (toy / "model.py").read_text().replace("egopipe_toy.", "")
    (lab.root / "my_model.py").write_text(settings + TRACEABLE)
    shutil.copy(toy / "network.py", lab.root)
    lab.edit("models", ["my_model.py"])
    train = {"steps": 2, "batch_size": 2, "eval_samples": 2}
    lab.edit("runs.mine", {"datasets": "coded", "model": {"name": "toy"}, "train": train})
    with buckets.gs_server(tmp_path) as endpoint:
        bucket = buckets.Bucket("gs", endpoint, monkeypatch, tmp_path / "cache")
        lab.edit("datasets.coded.source", bucket.put(lab.source, "coded"))
        own = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        run(sys.executable, "-c", IN_A_NOTEBOOK, site, bucket.address, cwd=tmp_path, env=os.environ | own)
        assert "model.ckpt" in bucket.content("model")


ON_THE_ROBOT = """
import importlib.util, sys
import numpy as np
from egopipe_client import Client

assert not any(map(importlib.util.find_spec, ["torch", "egopipe"]))
with Client(sys.argv[1], record="trials", max_step=99, hold="last") as client:
    np.save("action.npy", client.step({"state": [0.2, 0.4], "images": {"front": np.load("frame.npy")}}))
    client.end_episode(success=True)
"""


@pytest.mark.parametrize(
    "versions",
    ["numpy==1.23.* av==15.* websockets==15.0 msgpack==1.0.* pyarrow==16.*", "numpy>=2"],
    ids=["oldest", "newest"],
)
def test_the_client_installs_alone_and_gets_the_policys_own_action(tmp_path, versions):
    programs = new_environment(tmp_path / "environment", "3.10")
    run(programs / "pip", "install", "--no-compile", f"{ROOT / 'client'}[record]", *versions.split())
    frame = np.random.default_rng(0).integers(0, 256, (121, 121, 3), np.uint8)
    np.save(tmp_path / "frame.npy", frame)
    file = write_toy_model(tmp_path / "model.ckpt", toy_robot(recorded={}))
    with serving(file) as url:
        run(programs / "python", "-I", "-c", ON_THE_ROBOT, url, cwd=tmp_path)
    expected = load_policy(file, device="cpu").infer({"state": [0.2, 0.4], "images": {"front": frame}})
    np.testing.assert_array_equal(np.load(tmp_path / "action.npy"), expected["actions"][0])
    (episode,) = convert(tmp_path / "trials").episodes
    np.testing.assert_array_equal(episode.action, expected["actions"][:1])
