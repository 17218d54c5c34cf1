"""Prompts, camera slots, and datasets of every shape."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor

from egopipe.base.errors import InputError
from egopipe.models.interface import Embodiment
from egopipe.models.pi05.model import Pi05
from egopipe.models.pi05.prompt import state_bins
from egopipe.models.pi05.settings import Pi05Settings
from tests.support.pi05 import ALOHA, gradients, random_batch, random_model, sentencepiece_model


def prompt_of(model, task, state):
    context = model.host_context("aloha", [task], np.array([state], dtype=np.float32), {})
    return context["ids"][0, : context["lengths"][0]].tolist()


def as_text(ids):
    assert ids[0] == 2
    return bytes(each - 3 for each in ids[1:]).decode()


def test_the_prompt_follows_the_published_template():
    ids = prompt_of(random_model(), " pick_up\nthe 筆 ", [-1.5, -1, 0, 0.999, 7])
    assert as_text(ids) == "Task: pick up the 筆, State: -1 0 128 255 255;\nAction: "


def test_state_bins_equal_digitize_on_and_beside_every_edge():
    edges = np.linspace(-1, 1, 257, dtype=np.float32)
    values = np.concatenate([edges, np.nextafter(edges, -2), np.nextafter(edges, 2), np.float32([-1e9, 1e9])])
    assert state_bins(values) == (np.digitize(values, edges[:-1]) - 1).tolist()


@pytest.mark.setting("runs.*.model.state_in_prompt")
def test_the_state_can_be_left_out():
    assert as_text(prompt_of(random_model(state_in_prompt=False), "wipe_up", [0.5])) == "wipe up\n"


def test_a_sentencepiece_prompt_is_encoded_whole():
    proto = sentencepiece_model()
    model = random_model(tokenizer="some.model", assets={"tokenizer.model": proto})
    text = "Task: uncap the pen, State: 192 64;\nAction: "
    expected = SentencePieceProcessor(model_proto=proto).encode(text, add_bos=True)
    assert prompt_of(model, "uncap the pen", [0.5, -0.5]) == expected
    assert len(expected) < len(text)


def test_a_long_prompt_keeps_its_state_and_an_endless_one_is_refused():
    model = random_model()
    assert as_text(prompt_of(model, "very " * 200, [0.5])).endswith("very, State: 192;\nAction: ")
    with pytest.raises(InputError, match="Shorten the task"):
        prompt_of(model, "very " * 2000, [0.5])


def slots_of(names, **settings):
    embodiment = replace(ALOHA, cameras=tuple(names.split()))
    slots = Pi05(Pi05Settings(**settings), [embodiment], {}).slots["aloha"]
    return " ".join(slots.get(slot, "-") for slot in ("base", "left_wrist", "right_wrist"))


@pytest.mark.parametrize(
    ("cameras", "expected"),
    [
        ("cam_right_wrist cam_left_wrist cam_high", "cam_high cam_left_wrist cam_right_wrist"),
        ("cam_high cam_low cam_left_wrist cam_right_wrist", "cam_high cam_left_wrist cam_right_wrist"),
        ("wrist top", "top wrist -"),
        ("laptop phone front", "front laptop phone"),
        ("robot0_eye_in_hand agentview", "agentview robot0_eye_in_hand -"),
        ("HandRight head", "head - HandRight"),
        ("wrist_r wrist_l", "- wrist_l wrist_r"),
        ("exterior_1_left exterior_2_left wrist_left", "exterior_1_left wrist_left exterior_2_left"),
        ("camera", "camera - -"),
        ("", "- - -"),
    ],
)
def test_slots_are_detected_from_names(cameras, expected):
    assert slots_of(cameras) == expected


@pytest.mark.parametrize(
    "cameras", ["a b c d", "top side back wrist", "a b left_wrist right_wrist", "top wrist_1 wrist_2 wrist_r"]
)
def test_no_camera_is_dropped_on_a_guess(cameras):
    with pytest.raises(InputError, match=r"Choose with model\.cameras\.base"):
        slots_of(cameras)


@pytest.mark.setting(
    "runs.*.model.cameras.base", "runs.*.model.cameras.left_wrist", "runs.*.model.cameras.right_wrist"
)
def test_named_cameras_fill_their_slots_for_the_datasets_that_have_them():
    assert slots_of("a b c d", cameras={"base": "d", "left_wrist": "a", "right_wrist": "c"}) == "d a c"
    embodiments = [ALOHA, Embodiment("x", ("a", "b"), 2, 2, 4), Embodiment("y", ("c", "d"), 2, 2, 4)]
    model = Pi05(Pi05Settings(cameras={"base": ["b", "d"]}), embodiments, {})
    assert [model.cameras(each.name) for each in embodiments] == [ALOHA.cameras, ("b",), ("d",)]


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"base": "cam_hihg"}, "Did you mean 'cam_high'"),
        ({"base": ["cam_high", "cam_low"]}, "each slot one camera"),
        ({"base": "cam_high", "left_wrist": "cam_high"}, "each camera one slot"),
    ],
)
def test_a_wrong_camera_map_is_refused(named, message):
    with pytest.raises(InputError, match=message):
        slots_of("cam_high cam_low", cameras=named)


def test_a_checkpoint_keeps_the_slots_that_it_was_trained_with():
    trained = random_model(cameras={"right_wrist": "cam_high"})
    assert Pi05(Pi05Settings(), [ALOHA], trained.assets()).slots == {"aloha": {"right_wrist": "cam_high"}}


@pytest.mark.parametrize(
    "embodiment",
    [replace(ALOHA, state_dim=0), replace(ALOHA, cameras=()), replace(ALOHA, action_dim=48, horizon=1)],
    ids=["no state", "no cameras", "wide actions"],
)
def test_any_dataset_trains_and_acts(embodiment):
    model = random_model([embodiment])
    batch = random_batch(model, embodiment)
    found = gradients(model, batch)
    assert found.keys() == {name for name, each in model.named_parameters() if each.requires_grad}
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found.values())
    assert batch.actions(model).shape == (3, embodiment.horizon, embodiment.action_dim)


@pytest.mark.parametrize("settings", [{"weights": "folder", "tokenizer": "bytes"}, {"size": "micro"}])
def test_pretrained_weights_and_micro_refuse_wide_actions(settings):
    with pytest.raises(InputError, match="'aloha' has 33 action dimensions"):
        random_model([replace(ALOHA, action_dim=33)], **settings)


def test_embodiments_share_a_model_without_disturbing_each_other():
    human = Embodiment("human", ("front",), state_dim=0, action_dim=18, horizon=9)
    together = random_model([ALOHA, human])
    batches = [random_batch(together, each) for each in (ALOHA, human)]
    losses, shared_loss = together([batch.example for batch in batches])
    assert shared_loss is None
    for embodiment, batch, found in zip((ALOHA, human), batches, losses, strict=True):
        assert torch.equal(found, batch.losses(random_model([embodiment])))
