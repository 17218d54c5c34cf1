"""Which of the project's files a rollout depends on."""

from pathlib import Path

import pytest

from egopipe.base.hashes import FileDigests
from egopipe.config.rollout import RolloutSettings
from egopipe.stages.rollout.step import rollout_recipe

FILES = {
    "my_env.py": "import numpy, goal\nregister('Reach-v0', 'worlds.reach:Reach')\nopen('results/log')",
    "goal.py": "def reached():\n    from shapes.round import RADIUS\n    import my_env",
    "shapes/round.py": "import sys\nsys.path.append('./lib')",
    "lib/units.py": "",
    "worlds/reach.py": "from . import table\nimport_module('physics')",
    "worlds/table.py": "not Python (",
    "physics.py": "",
    "plots.py": "import goal",
    "results/old/script.py": "",
}


@pytest.mark.parametrize("edited", FILES)
def test_a_rollout_is_stale_after_an_edit_of_any_module_that_it_uses(tmp_path, monkeypatch, edited):
    def fingerprint():
        return rollout_recipe(RolloutSettings(env="my_env:Reach-v0"), "model", FileDigests()).fingerprint

    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    before = fingerprint()
    Path(edited).write_text(FILES[edited] + "\n# edited")
    assert (fingerprint() == before) == (edited in ("plots.py", "results/old/script.py"))


@pytest.mark.parametrize(("folder", "counts"), [("checkout", True), ("site-packages", False)])
def test_a_package_outside_the_project_counts_unless_it_is_installed(tmp_path, monkeypatch, folder, counts):
    def fingerprint():
        return rollout_recipe(RolloutSettings(env="lab_env:Reach-v0"), "model", FileDigests()).fingerprint

    (package := tmp_path / folder / "lab_goals").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "reach.py").write_text("RADIUS = 1")
    (tmp_path / "lab_env.py").write_text("from lab_goals.reach import RADIUS")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.chdir(tmp_path)
    before = fingerprint()
    (package / "reach.py").write_text("RADIUS = 20")
    assert (fingerprint() != before) == counts


SCENES = {
    "scene_env.py": """load(HERE / "assets" / "table.xml", f"{HERE}/robots/arm.urdf", f'{task}_goal.xml')""",
    "assets/table.xml": '<mujoco><compiler meshdir="meshes"/><include file="cup.xml"/><mesh file="top.STL"/>',
    "assets/cup.xml": '<include file="table.xml"/>',
    "assets/meshes/top.STL": "",
    "robots/arm.urdf": "",
    "lift_goal.xml": "",
    "chosen/room.sdf": "",
    "assets/unused.xml": "",
}


@pytest.mark.parametrize("edited", SCENES)
def test_a_rollout_is_stale_after_an_edit_of_a_scene_that_it_names(edited):
    def fingerprint():
        settings = RolloutSettings(env="scene_env:Reach-v0", options={"world": "chosen/room.sdf"})
        return rollout_recipe(settings, "model", FileDigests()).fingerprint

    for name, text in SCENES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    before = fingerprint()
    Path(edited).write_text(SCENES[edited] + "\n")
    assert (fingerprint() == before) == (edited == "assets/unused.xml")
