"""From a subfolder, commands find their project, as git does."""

import json
import shutil

from tests.support.stand_ins import CONFIG


def test_the_project_is_found_from_a_subfolder(cheap):
    printed = cheap.say("train", "base", folder="recordings/coded")
    assert f"Using the project in {cheap.root}" in printed
    assert cheap.states()["train base"] == "up to date"
    assert not (cheap.source / "results").exists()


def test_typed_paths_start_from_where_they_are_typed(cheap):
    here = cheap.root / "recordings"
    shutil.copytree(cheap.source, here / "day 2")
    (here / "small.yaml").write_text("datasets: {d: {images: {size: 4}}}")

    assert "Episodes   3" in cheap.say("inspect", "day 2", folder=here)
    cheap.say("convert", "--dataset=more", "--source=day 2", folder=here)
    assert cheap.states()["convert more"] == "up to date"
    cheap.say("train", "base", "--config=small.yaml", "--results=out", folder=here)
    assert json.loads((here / "out/base/model.ckpt").read_bytes())["learnt"]["store"]["size"] == 4


def test_a_whole_config_needs_no_project(cheap):
    here = cheap.root / "recordings"
    (here / "own.json").write_text(json.dumps(CONFIG | {"datasets": {"d": {"source": "coded"}}}))
    cheap.say("convert", "--dataset=d", "--config=own.json", folder=here)
    assert (here / "results/data/d/manifest.json").exists()


def test_another_programs_config_is_not_taken_for_a_project(cheap):
    cheap.config.write_text("model: {layers: 3}\nserver: {port: 80}\n")
    assert "train pi05" in cheap.say("status", folder="recordings")


def test_a_tilde_that_the_shell_left_is_expanded(cheap, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cheap.say("init", "~/new")
    assert "train pi05" in cheap.say("status", "--config=~/new/config/config.yaml")
    assert "--force" in cheap.say("train", "-h")
