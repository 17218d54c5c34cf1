"""A model from another package, with two frames of history, on recordings in that package's format."""

import ast
import os
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pytest
import torch
from websockets.sync.client import connect

import egopipe
from egopipe import InputError, ModelSettings, PolicyModel, load_policy, open_store
from egopipe.commands.serve.messages import pack
from egopipe.config.base import Section
from egopipe.config.layers import Layer
from egopipe.config.loading import validated
from egopipe.config.reference import reference_page
from tests.commands.serve.test_server import serving
from tests.support.coded import code, coded_frames, coded_state, read_code
from tests.support.models import random_observation
from tests.support.projects import LENGTHS
from tests.support.serving import plain_unpack
from tests.support.training import outputs

GAP = 2
RUN = {
    "datasets": "coded",
    "model": {"name": "toy", "gap": GAP},
    "normalization": "minmax",
    "train": {"steps": 6, "batch_size": 4, "eval_samples": 4},
    "evaluate": {"samples": LENGTHS[1]},
}


@pytest.fixture
def seen(plugin, monkeypatch):
    """Every observation that reaches the network."""
    from egopipe_toy.network import Toy

    observations, predict = [], Toy.predict
    monkeypatch.setattr(Toy, "predict", lambda self, each: observations.append(each) or predict(self, each))
    return observations


def presents(seen):
    """Checks both frames of each sample by their pixels and states, and returns its (episode, frame)."""
    rows = np.concatenate([coded_state(episode, range(LENGTHS[episode])) for episode in (0, 2, 3)])
    found = []
    while seen:
        observation = seen.pop(0)
        states = (observation.state.numpy() + 1) / 2 * np.ptp(rows, axis=0) + rows.min(axis=0)
        for row, state in enumerate(states):
            episode, frame = map(round, state[-1, :2])
            frames = [max(0, frame - GAP), frame]
            np.testing.assert_allclose(state, coded_state(episode, frames), atol=1e-3)
            pixels = 255 * observation.images["eye"][row].permute(0, 2, 3, 1).numpy()
            assert list(map(read_code, pixels)) == [code(0, episode, each) for each in frames]
            found.append((episode, frame))
    return found


def recorded(project, number):
    episode = open_store(project.root / "results/data/toys").episodes[number]
    frames = {camera: episode.frames(camera) for camera in episode.cameras}
    return [
        {"state": state, "images": {camera: frames[camera][frame] for camera in frames}}
        for frame, state in enumerate(episode.state)
    ]


def test_the_earlier_frame_is_the_right_one_in_training_evaluation_and_serving(
    project, seen, plugin, monkeypatch
):
    from egopipe_toy.reader import write

    (source := project.root / "toys").mkdir()
    for number, frames in enumerate(map(range, LENGTHS)):
        state = coded_state(number, frames)
        write(source / f"{number}.toy", state, state + 0.5, coded_frames(0, number, frames))
    project.edit("datasets.toys", {"source": "toys", "fps": 30, "actions": {"horizon": 4}})
    project.edit("runs.toy", RUN | {"datasets": "toys"})
    assert project.call("convert", "--dataset", "toys") == 0
    assert project.call("train", "--run", "toy") == 0
    trained_on = presents(seen)
    assert {episode for episode, _ in trained_on} == {0, 1, 2, 3}
    assert {0, 1, 2, 5} <= {frame for _, frame in trained_on}
    stored, _ = outputs(project, "toy")
    assert (stored["settings"]["train"]["lr"], stored["ema"]) == (0.01, {})

    monkeypatch.setattr("egopipe.stages.evaluate.run.reliance", lambda *_: {})  # it swaps frames on purpose
    assert project.call("evaluate", "--run", "toy") == 0
    assert set(presents(seen)) == {(1, frame) for frame in range(LENGTHS[1])}
    message = (project.root / "results/toy/eval.html").read_text()
    assert "0.0 s to 0.2 s" in message and "episode's 0.2 s" in message

    file = project.root / "results/toy/model.ckpt"
    policy, episodes = load_policy(file), [recorded(project, number) for number in (0, 3)]
    assert policy.history == (-GAP, 0)
    recent = deque(maxlen=1 + GAP)
    for observation in episodes[0]:
        recent.append(observation)
        policy.infer(policy.with_past(recent))
    assert presents(seen) == [(0, frame) for frame in range(LENGTHS[0])]
    together = policy.infer_batch([policy.with_past(episode[:6]) for episode in episodes])
    assert presents(seen) == [(0, 5), (3, 5)]

    with serving(file) as url, connect(url, proxy=None) as one, connect(url, proxy=None) as other:
        assert [plain_unpack(client.recv())["history"] for client in (one, other)] == [[-GAP, 0]] * 2
        seen.clear()  # the warm-up
        for client, episode, expected in zip((one, other), episodes, together, strict=True):
            client.send(pack(episode[5] | {"past": [episode[3]]}))
            np.testing.assert_allclose(plain_unpack(client.recv())["actions"], expected, atol=1e-4)
        assert presents(seen) == [(0, 5), (3, 5)]
        one.send(pack(episodes[0][6]))
        assert "2 frames ago" in one.recv()

    first, second = episodes[0][:2]
    for past, complaint in [
        ([first, first], "a list of 1 earlier observation,"),
        (first, "a list of 1 earlier observation,"),
        ([{"images": first["images"]}], r"past\[0\]: The observation has no state"),
    ]:
        with pytest.raises(InputError, match=complaint):
            policy.infer(second | {"past": past})
    with pytest.raises(InputError, match="samples nothing"):
        policy.infer(second | {"past": [first]}, np.zeros((4, 3)))

    plugin()
    with pytest.raises(InputError, match=r"holds a 'toy' model.*Install the package 'egopipe-toy'"):
        load_policy(file)


def test_a_samples_frames_are_augmented_alike(project, seen):
    augment = {"brightness": 0.5, "rotation": 20, "crop_scale": [0.5, 0.9]}
    project.edit("runs.toy", RUN | {"augment": augment, "model": {"name": "toy", "gap": 100}})
    assert project.call("train", "--run", "toy") == 0
    # The lower half is the same in every recorded frame, and the wrist camera is only recoloured.
    lower = torch.cat([each.images["wrist"][..., 24:, :] for each in seen])
    assert (lower[:, 0] - lower[:, 1]).abs().mean() < 0.01 < lower.std(dim=0).mean()
    at_the_start = [
        frames
        for each in seen
        for frames, state in zip(each.images["top"], each.state, strict=True)
        if torch.equal(*state)
    ]
    assert at_the_start and all(torch.allclose(*frames, atol=1e-6) for frames in at_the_start)


def test_the_past_has_the_presents_cameras_and_goes_only_to_a_model_that_reads_it(project, plugin):
    project.edit("runs.toy", RUN)
    assert project.call("train", "--run", "toy") == 0
    toy, pi05 = (load_policy(project.root / f"results/{run}/model.ckpt") for run in ("toy", "pi05"))
    now = random_observation(toy.robot)
    with pytest.raises(InputError, match="has the camera 'wrist'"):
        toy.infer(now | {"past": [now | {"images": {"top": now["images"]["top"]}}]})
    with pytest.raises(InputError, match="reads only the present"):
        pi05.infer(now | {"past": [now]})


def config_with(**model):
    return validated([Layer("mine.yaml", {"runs": {"r": {"datasets": "d", "model": model}}})])


def test_its_settings_are_checked_and_listed_like_any_others(plugin):
    with pytest.raises(InputError, match=r"mine.yaml: runs.r.model.gaps: .*Did you mean 'gap'"):
        config_with(name="toy", gaps=1)
    with pytest.raises(InputError, match="Did you mean 'toy'"):
        config_with(name="toys")
    with pytest.raises(InputError, match=r"history is \(1, 0\)"):
        config_with(name="toy", gap=-1)
    section = reference_page().partition("`runs.*.model` for toy")[2]
    assert "`train.lr: 0.01`" in section and "| `gap` | `1` | How many frames" in section


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("odd", "egopipe_toy.gone:Settings", "other offers 'odd'.*raised ModuleNotFoundError"),
        ("odd", "egopipe_toy.network:Toy", "not a subclass of egopipe.ModelSettings"),
        ("odd", "egopipe_toy.model:ToySettings", "does not default to 'odd'"),
        ("toy", "egopipe_toy.model:ToySettings", "Both egopipe-toy and other offer 'toy'"),
    ],
)
def test_a_faulty_package_is_named_and_harms_no_other_model(plugin, install, name, value, complaint):
    install("other", {"egopipe.models": {name: value}})
    with pytest.raises(InputError, match=complaint):
        config_with(name=name)
    assert config_with(name="hpt").runs["r"].model.size == "default"


def test_a_package_cannot_replace_a_built_in_model(install):
    install("other", {"egopipe.models": {"hpt": "egopipe_toy.model:ToySettings"}})
    assert config_with(name="hpt").runs["r"].model.window(1).history is None
    with pytest.raises(InputError, match="Both other and egopipe offer 'hpt'"):
        reference_page()


def test_reading_the_config_imports_neither_torch_nor_numpy(plugin):
    script = (
        "import sys; from egopipe.config.reference import reference_page; "
        "print('for toy' in reference_page(), {'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def test_the_package_imports_only_public_names():
    imported = {
        (getattr(node, "module", None) or alias.name, alias.name)
        for file in Path(__file__).parent.glob("egopipe_toy/*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {each for each in imported if each[0].partition(".")[0] == "egopipe"}
    assert ours and ours <= {("egopipe", name) for name in ["egopipe", *egopipe.__all__]}


@pytest.mark.parametrize(
    ("base", "hook", "replacement"),
    [
        (ModelSettings, "history", "window"),
        (ModelSettings, "reads_prompt", "capabilities"),
        (ModelSettings, "load_weights", "pretrained_parts"),
        (ModelSettings, "exporter", "exporters"),
        (ModelSettings, "check_normalization", "check"),
        (ModelSettings, "prepare_for_inference", "PolicyModel"),
        (ModelSettings, "max_delay", "capabilities"),
        (PolicyModel, "own_rates", "lr_overrides"),
        (PolicyModel, "adapted", "remap_state_dict"),
    ],
)
def test_a_hook_of_release_0_2_is_refused_and_its_replacement_named(base, hook, replacement):
    with pytest.raises(InputError, match=f"Old .*{hook}.* `?{replacement}"):
        type(base)("Old", (base,), {"__module__": __name__, hook: lambda self: None})


def test_the_package_of_an_outdated_model_is_named(install, tmp_path, monkeypatch):
    (tmp_path / "outdated.py").write_text(
        "from typing import ClassVar\nfrom egopipe import ModelSettings\n"
        "class Old(ModelSettings):\n    MIXES_SAMPLES: ClassVar[bool] = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    install("other", {"egopipe.models": {"old": "outdated:Old"}})
    with pytest.raises(InputError, match=r"package other .*MIXES_SAMPLES to capabilities.*CHANGELOG"):
        config_with(name="old")


def test_a_new_key_is_hashed_only_once_it_is_set_at_any_depth():
    class Part(Section):
        UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset({"new"})
        old: int = 1
        new: int = 2

    class Grown(ModelSettings):
        name: Literal["grown"] = "grown"
        one: Part = Part()
        named: dict[str, Part]
        listed: tuple[Part, ...]

    assert Grown(named={"a": {}, "b": {"new": 3}}, listed=[{"new": 4}, {}]).for_recipe() == {
        "name": "grown",
        "one": {"old": 1},
        "named": {"a": {"old": 1}, "b": {"old": 1, "new": 3}},
        "listed": [{"old": 1, "new": 4}, {"old": 1}],
    }


@pytest.mark.install
def test_the_example_installs_with_pip(tmp_path):
    source, site = shutil.copytree(Path(__file__).parent, tmp_path / "source"), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source], check=True
    )
    shutil.rmtree(source)
    script = (
        "from egopipe import Embodiment; from egopipe.config.models import model_class; "
        "model = model_class('toy')().build([Embodiment('arm', ('top',), 2, 3, 5)], {}); "
        "import egopipe_toy.format; print(model.linear.out_features, egopipe_toy.__file__)"
    )
    path = os.pathsep.join([str(site), str(Path(egopipe.__file__).parent.parent)])
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, text=True
    )
    assert printed == f"15 {site / 'egopipe_toy/__init__.py'}\n"
