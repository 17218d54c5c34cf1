"""`clean` deletes only what egopipe wrote and what nothing in the config names."""

import os
import resource
import shutil

import pytest

from egopipe import open_store


@pytest.fixture
def outdated(cheap):
    """The history folder of a model, and that of its store, which the config no longer asks for."""
    cheap.say("train", "base")
    (model,) = cheap.root.glob("results/base/history/*")
    (manifest,) = cheap.root.glob("results/data/d/history/*/manifest.json")
    cheap.edit("datasets.d.images.size", 4)
    cheap.say("train", "base")
    return model, manifest.parent


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_a_users_files_stay_wherever_they_lie(cheap, outdated):
    model, store = outdated
    episodes = cheap.root / "results/data/d/episodes"
    used = {episodes.parent / each.record.path for each in open_store(episodes.parent).episodes}
    old_episode = min(set(episodes.iterdir()) - used)
    mine = {
        *(folder / "notes.txt" for folder in (model, model.parent, store, episodes, old_episode / "images")),
        model / "checkpoints/step-000000001/notes.txt",
        model.parent / "0123456789abcdef0123/model.ckpt",
        model.parent.parent / ".download.partial",
        model / "metrics.csv",
    }
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    mine |= files_in(shutil.copytree(old_episode, episodes / "backup.zarr"))
    mine |= files_in(shutil.copytree(model, model.parent / "the good one"))

    assert "that egopipe did not write" in cheap.say("clean", "--delete")
    assert mine <= files_in(cheap.root)
    assert files_in(model) | files_in(store) | files_in(old_episode) <= mine | {model / "receipt.json"}
    assert "Nothing is unused" in cheap.say("clean")


@pytest.mark.parametrize(
    ("key", "wrapped"),
    [
        ("abtests.t", lambda path: {"run": "base", "b": {"init_from": path}}),
        ("abtests.t", lambda path: {"run": "base", "both": {"model": {"encoder_weights": path}}}),
        ("runs.tuned.norm_stats", lambda path: {"d": path}),
        ("user", lambda path: {"deploy": [{"model": path}]}),
        ("user", lambda path: {"folder": path.rpartition("/history")[0]}),
        ("user", lambda path: {"keep": {path: "the best"}}),
        ("user", lambda path: {"link": "best.ckpt"}),
    ],
)
def test_what_the_config_names_stays_wherever_it_is_named(cheap, outdated, key, wrapped):
    model, store = outdated
    (cheap.root / "best.ckpt").symlink_to(model / "model.ckpt")
    cheap.edit(key, wrapped(str(model.relative_to(cheap.root) / "model.ckpt")))
    cheap.say("clean", "--delete")
    assert ((model / "model.ckpt").exists(), store.exists()) == (True, False)


def test_a_named_manifest_keeps_its_episodes(cheap, outdated):
    cheap.edit("user.old_store", str(outdated[1] / "manifest.json"))
    cheap.say("clean", "--delete")
    assert len(list(cheap.root.glob("results/data/d/episodes/*"))) == 6


def test_commands_follow_the_snakefiles_configfile(cheap, outdated):
    model = outdated[0] / "model.ckpt"
    (cheap.root / "mine.yaml").write_text(f"runs: {{base: {{init_from: {model}}}}}\nsamples: [a]\n")
    (cheap.root / "Snakefile").write_text('configfile: "mine.yaml"\ninclude: "workflow/pipeline.smk"\n')
    assert "init_from changed" in cheap.states()["train base"]
    cheap.say("clean", "--delete")
    assert model.exists()


def test_it_holds_few_files_open_however_many_runs_there_are(cheap, outdated):
    for number in range(200):
        (cheap.root / f"results/old{number}/history").mkdir(parents=True)
        (cheap.root / f"results/old{number}/.train.lock").touch()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))  # noqa: PTH208
    try:
        cheap.say("clean", "--delete")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not outdated[0].exists()
