"""The model card, and the way to the hub and back. The real hub client talks to the stand-in hub."""

import json
import re

import pytest

from egopipe import load_policy
from egopipe.base.errors import InputError
from egopipe.config.loading import load_config
from egopipe.policy.model_file import read_provenance
from egopipe.stages.table import open_dag
from egopipe.stages.train.leaks import doubt_about_the_start, signatures_trained_on, start_provenance
from tests.support.hub_projects import logged_in_hub
from tests.support.stand_in_hub import ModelRepository
from tests.support.training import largest_difference

pytestmark = pytest.mark.usefixtures("no_report")
MODEL, ADDRESS = "results/small/model.ckpt", "hf://lab/arm"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with logged_in_hub(monkeypatch, tmp_path) as server:
        yield server


def upload(project, *options, status=0):
    return project.say("export", "--run=small", f"--out={ADDRESS}", *options, status=status)


def test_the_card_says_how_the_model_was_made_and_hides_the_machine_s_folders(small):
    small.edit("datasets.coded.task", "`lift` <img src=x>\n# [it](there)")
    small.say("export", "--run=small", "--out=shared")
    card = (small.root / "shared/README.md").read_text()

    assert card.startswith("---\nlibrary_name: egopipe\npipeline_tag: robotics\n")
    assert "- episodes trained on: `3 (0, 2, 3)`" in card
    assert "- source: `coded`" in card
    assert str(small.root.parent) not in card
    assert "<img" in card
    assert not re.search(r"<img|\]\(", re.sub(r"(`+).*?(?<!`)\1(?!`)", "", card))


@pytest.mark.parametrize("target", ["egopipe", "lerobot-plugin"])
def test_no_file_of_an_export_names_a_folder_of_this_machine(small, target):
    small.say("train", "small")
    (start := small.root / "customer_a/start.ckpt").parent.mkdir()
    (small.root / MODEL).rename(start)
    small.edit("runs.small.init_from", "customer_a/start.ckpt" if target == "egopipe" else str(start))
    small.say("export", "--run=small", "--out=shared", f"--format={target}")
    for file in (small.root / "shared").iterdir():
        for folder in "customer_a", str(small.root), str(small.source.parent):
            assert folder.encode() not in file.read_bytes(), (file, folder)
    weights = (load_policy(small.root / each)._model.state_dict() for each in (MODEL, "shared/model.ckpt"))
    assert largest_difference(*weights) == 0
    assert re.search(r"init_from +start.ckpt\n", small.say("describe", "shared/model.ckpt"))


def test_an_upload_is_private_and_comes_back_by_its_address(small, hub):
    assert "private" in upload(small)
    repository = hub.models["lab/arm"]
    assert repository.private
    assert str(small.source.parent).encode() in (small.root / MODEL).read_bytes()
    assert not any(str(small.source.parent).encode() in each for each in repository.commits[-1].values())
    assert f'load_policy("{ADDRESS}")'.encode() in repository.commits[-1]["README.md"]

    first_commit, earlier = repository.head, load_policy(small.root / MODEL)._model.state_dict()
    upload(small, "--set=runs.small.train.seed=1")
    later = load_policy(small.root / MODEL)._model.state_dict()
    assert largest_difference(earlier, later) > 0
    assert largest_difference(load_policy(ADDRESS)._model.state_dict(), later) == 0
    assert largest_difference(load_policy(f"{ADDRESS}@{first_commit}")._model.state_dict(), earlier) == 0

    (small.root / "notes").mkdir()
    small.say("evaluate", f"--checkpoint={ADDRESS}", "--dataset=coded", "--out=judged", folder="notes")
    assert json.loads((small.root / "notes/judged/eval.json").read_text())["datasets"]["coded"][
        "episodes"
    ] == ["1"]
    assert re.search(r"train.seed +1\n", small.say("describe", ADDRESS))
    assert list(small.root.glob("hf:*")) + list(small.root.glob(".egopipe-export-*")) == []


def test_only_public_makes_a_repository_public(small, hub, steps_taken):
    hub.models["lab/arm"] = ModelRepository(private=False)
    assert "exists and is public" in upload(small, status=2)
    assert steps_taken == []

    del hub.models["lab/arm"]
    upload(small, "--public")
    assert not hub.models["lab/arm"].private


def test_a_repository_with_other_files_is_left_alone(small, hub):
    hub.models["lab/arm"] = ModelRepository(True, [{"README.md": b"mine"}])
    message = upload(small, status=2)
    assert "other things" in message and "README.md" in message
    assert len(hub.models["lab/arm"].commits) == 1


def test_a_run_knows_the_episodes_of_an_export_on_the_hub_that_it_starts_from(project, hub, monkeypatch):
    project.say("export", "--run=pi05", f"--out={ADDRESS}", "--format=lerobot", "--nonstandard")
    monkeypatch.chdir(project.root)
    project.edit("runs.pi05.model.tokenizer", "bytes")
    project.edit("runs.pi05.model.weights", "lab/arm")
    dag = open_dag(load_config())
    inherited = signatures_trained_on(start_provenance(dag, dag.run("pi05")))
    assert inherited and inherited == signatures_trained_on(
        read_provenance(project.root / "results/pi05/model.ckpt")
    )
    files = hub.models["lab/arm"].commits[-1]
    del files["egopipe_episodes.json"]  # as in release 0.2
    assert "maybe_seen" in doubt_about_the_start(dag, dag.run("pi05"), "coded")
    del files["egopipe_export.json"]  # as in anyone else's repository
    assert start_provenance(dag, dag.run("pi05")) is None

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    project.edit("runs.pi05.model.weights", "lab/never-asked")
    dag = open_dag(load_config())
    assert "the hub did not say" in doubt_about_the_start(dag, dag.run("pi05"), "coded")


def test_another_format_takes_the_place_of_the_earlier_export(project, hub):
    project.say("export", "--run=pi05", f"--out={ADDRESS}")
    project.say("export", "--run=pi05", f"--out={ADDRESS}", "--format=lerobot", "--nonstandard")
    files = hub.models["lab/arm"].commits[-1]
    assert {"model.safetensors", "README.md"} <= files.keys()
    assert "model.ckpt" not in files
    with pytest.raises(InputError, match=r"has no model\.ckpt"):
        load_policy(ADDRESS)


def test_a_missing_login_is_found_before_training(small, steps_taken, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert "hf auth login" in upload(small, status=2)
    assert steps_taken == []


@pytest.mark.parametrize(
    ("address", "words"),
    [("hf://lab/absent", "does not exist, or is private"), ("hf://lab", "Write hf://owner/name")],
)
def test_a_wrong_address_is_named(address, words):
    with pytest.raises(InputError, match=words):
        load_policy(address)


def test_a_card_that_was_edited_on_the_hub_can_be_found_again(small, hub):
    upload(small)
    repository = hub.models["lab/arm"]
    repository.commits.append(repository.commits[-1] | {"README.md": b"mine"})
    edited = repository.head
    assert edited in upload(small, "--set=runs.small.train.seed=1")
