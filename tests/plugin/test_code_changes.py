"""A result is stale once the plug-in that made it changes, and other results are not."""

import json
import shutil
import sys
import tomllib
from importlib import import_module, invalidate_caches
from types import SimpleNamespace

import numpy as np
import pytest

from egopipe.base.hashes import FileDigests
from egopipe.config.loading import load_config
from egopipe.config.models import model_code
from egopipe.config.rollout import RolloutSettings
from egopipe.stages.rollout.step import rollout_recipe
from egopipe.stages.table import open_dag
from tests.data.sources.test_hub import ADDRESS, hub  # noqa: F401
from tests.plugin.conftest import HERE
from tests.support.converting import convert, dag_for
from tests.support.formats import write_aloha
from tests.support.numbered import numbered_frames, states
from tests.support.projects import Project


def forget():
    for name in [each for each in sys.modules if each.startswith("lab_")]:
        del sys.modules[name]
    invalidate_caches()


@pytest.fixture
def package(request, tmp_path, monkeypatch):
    """A copy of the toy package that imports a second module. `edit` changes a file, and forgets both."""
    home = tmp_path / getattr(request, "param", "editable")
    shutil.copytree(HERE / "egopipe_toy", home / "lab_toy", ignore=shutil.ignore_patterns("__pycache__"))
    for file in home.glob("lab_toy/*.py"):
        file.write_text(file.read_text().replace("egopipe_toy", "lab_toy"))
    (home / "lab_toy/__init__.py").write_text('import lab_common\nSCENE = "rail.xml"\n')
    (home / "lab_toy/rail.xml").write_text("<mujoco/>")
    (home / "lab_common.py").write_text("GAIN = 1\n")
    (home / "lab_unrelated.py").write_text("GAIN = 1\n")
    (info := home / "lab_toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-toy\nVersion: 1.0\n")
    if home.name == "site-packages":
        (info / "RECORD").write_text("lab_toy/__init__.py,,\nlab_common.py,,\n")
    groups = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{key} = {value}" for group, own in groups.items() for key, value in own.items()]
    (info / "entry_points.txt").write_text("\n".join(lines).replace("egopipe_toy", "lab_toy"))
    monkeypatch.syspath_prepend(home)
    monkeypatch.setenv("PYTHONPATH", str(home), prepend=":")

    def edit(name, old, new):
        assert old in (home / name).read_text()
        (home / name).write_text((home / name).read_text().replace(old, new))
        forget()

    yield SimpleNamespace(edit=edit, home=home)
    forget()


@pytest.fixture
def takes(package, tmp_path):
    (tmp_path / "takes").mkdir()
    for number in range(2):
        state, frames = states(number, 4, 3), numbered_frames(0, number, 4)
        import_module("lab_toy.reader").write(tmp_path / f"takes/{number}.toy", state, state + 0.5, frames)
    return tmp_path / "takes"


def reasons(source, results):
    return dag_for(source, results).step("convert", "d").reasons()


@pytest.mark.parametrize("package", ["editable", "site-packages"], indirect=True)
def test_the_code_of_a_model_and_a_simulator_is_in_their_recipes(package):
    def hashes():
        rollouts = (rollout_recipe(RolloutSettings(env=env), "", FileDigests()) for env in ("rail", "pusht"))
        return [model_code("toy", FileDigests()), *(each.fingerprint for each in rollouts)]

    for name, old, new, changes in [
        ("lab_unrelated.py", "1", "22", [False, False, False]),
        ("lab_common.py", "1", "22", [True, True, False]),
        ("lab_toy/network.py", "import", "import ", [True, True, False]),
        ("lab_toy/rail.xml", "/>", " />", [False, True, False]),
    ]:
        before = hashes()
        package.edit(name, old, new)
        assert [one != other for one, other in zip(before, hashes(), strict=True)] == changes, name
    assert model_code("compact", FileDigests()) == {}


@pytest.mark.parametrize("where", ["alone", "merged", "on the hub"])
def test_a_changed_reader_decodes_again(package, takes, tmp_path, hub, where):  # noqa: F811
    hub.publish(takes)
    source = {"alone": takes, "merged": takes / "*.toy", "on the hub": ADDRESS}[where]
    convert(source, results=tmp_path / "results")
    assert not reasons(source, tmp_path / "results")
    package.edit("lab_toy/reader.py", 'iter(self._array("frames"))', 'iter(255 - self._array("frames"))')
    (reason,) = reasons(source, tmp_path / "results")
    assert "lab_toy/reader.py" in reason
    episode = convert(source, results=tmp_path / "results").episodes[1]
    np.testing.assert_array_equal(episode.frames("eye"), 255 - numbered_frames(0, 1, 4))


def test_a_store_outlives_its_source_and_other_formats_ignore_the_plug_in(package, takes, tmp_path, hub):  # noqa: F811
    aloha = write_aloha(tmp_path / "aloha/episode_0.hdf5", 0, 4).parent
    hub.publish(aloha)
    stores = {source: tmp_path / f"results{number}" for number, source in enumerate([takes, aloha, ADDRESS])}
    for source, results in stores.items():
        convert(source, results=results)
    shutil.rmtree(takes)
    package.edit("lab_common.py", "1", "22")
    assert not any(reasons(*each) for each in stores.items())


def test_a_store_and_a_model_of_release_two_stay_current_until_the_code_changes(
    package, takes, tmp_path, monkeypatch, no_report
):
    project = Project(tmp_path)
    project.config.parent.mkdir()
    run = {"datasets": "d", "model": {"name": "toy"}, "norm_stats": "stats.json", "train": {"steps": 1}}
    dataset = {"source": "takes", "fps": 30, "actions": {"horizon": 2}}
    project.config.write_text(json.dumps({"datasets": {"d": dataset}, "runs": {"r": run}}))
    figures = {"mean": [0] * 3, "std": [1] * 3, "q01": [-1] * 3, "q99": [1] * 3}
    (tmp_path / "stats.json").write_text(json.dumps({"norm_stats": {"state": figures, "actions": figures}}))
    with monkeypatch.context() as release_two:
        release_two.setattr("egopipe.base.plugins.files_of", lambda *_: {})
        release_two.setattr("egopipe.stages.convert.run.SPLIT", {})
        project.say("train", "--run=r")
    monkeypatch.chdir(tmp_path)

    def are_current():
        dag = open_dag(load_config())
        return [dag.step("convert", "d").is_current(), dag.step("train", "r").is_current()]

    assert are_current() == [True, True]
    package.edit("lab_common.py", "1", "22")
    assert are_current() == [False, False]
    assert "the model's code in lab_common.py changed" in open_dag(load_config()).step("train", "r").reasons()
    package.edit("lab_common.py", "22", "1")
    assert are_current() == [True, True]

    project.say("convert", "--dataset=d", "--force")
    assert are_current() == [True, True]
    package.edit("lab_common.py", "1", "22")
    assert are_current() == [False, False]


def test_a_changed_expert_demonstrates_again(package, tmp_path):
    source, results = "sim:rail?tasks=left&episodes=1", tmp_path / "results"
    (before,) = convert(source, results=results, threads=1).episodes
    actions = before.action.copy()
    slower = "def drive(rail):\n    return [0.9 * each for each in fast(rail)]\n\n\ndef fast("
    package.edit("lab_toy/simulator.py", "def drive(", slower)
    assert reasons(source, results)
    (after,) = convert(source, results=results, threads=1).episodes
    np.testing.assert_allclose(after.action[0], 0.9 * actions[0], rtol=1e-6)
