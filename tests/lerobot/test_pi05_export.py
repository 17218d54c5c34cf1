"""LeRobot itself runs an export. Its loader hides load errors, so the actions are compared."""

import re
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor

from egopipe import load_policy
from egopipe.models.pi05.sizes import SIZES
from egopipe.models.pi05.weights import load_weights
from egopipe.policy.model_file import read_model_file
from tests.support.exports import export_file, published_model_writer
from tests.support.files import ROOT
from tests.support.models import make_robot, random_noise, random_observation, write_model
from tests.support.pi05 import sentencepiece_model
from tests.support.plain_policy import as_unit_tensor

TINY, VOCABULARY = SIZES["tiny"], 320
DELTAS = {"horizon": 6, "delta": "0,2-5,7-12"}
ROBOTS = {
    "absolute": {"actions": {"horizon": 6}},
    "zscore": {"actions": DELTAS, "normalization": "zscore", "action_names": [f"j{i}_" for i in range(14)]},
    "minmax": {"actions": DELTAS, "normalization": "minmax", "action_names": [f"J{i}" for i in range(14)]},
    "wide": {"actions": DELTAS, "state_dim": 70, "action_dim": 40},
    "unsorted": {"actions": DELTAS, "cameras": {"a_right_wrist": (64, 48), "z_top": (64, 48)}},
}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Both sides take the tiny size for the published one."""
    shrink_lerobot(monkeypatch)
    stand_in = SimpleNamespace(
        from_pretrained=lambda name, **_: {"google/paligemma-3b-pt-224": tokenize}[name]
    )
    monkeypatch.setattr("lerobot.processor.tokenizer_processor.AutoTokenizer", stand_in)
    return published_model_writer(tmp_path, monkeypatch)


def shrink_lerobot(monkeypatch):
    from lerobot.policies.pi05 import modeling_pi05 as theirs

    def gemma(variant):
        size = {"gemma_2b": TINY.prefix, "gemma_300m": TINY.expert}[variant]
        return theirs.GemmaConfig(size.width, size.depth, size.mlp, size.heads, 1, size.head_size)

    paligemma, expert = theirs.PaliGemmaForConditionalGenerationWithPiGemma, theirs.PiGemmaForCausalLM

    def small_paligemma(config):
        config.text_config.vocab_size = VOCABULARY
        vision = config.vision_config
        vision.patch_size, vision.hidden_size = TINY.vision.patch, TINY.vision.width
        vision.intermediate_size, vision.projection_dim = TINY.vision.mlp, TINY.prefix.width
        vision.num_hidden_layers, vision.num_attention_heads = TINY.vision.depth, TINY.vision.heads
        return paligemma(config=config)

    def small_expert(config):
        config.vocab_size = VOCABULARY
        return expert(config=config)

    monkeypatch.setattr(theirs, "get_gemma_config", gemma)
    monkeypatch.setattr(theirs, "PaliGemmaForConditionalGenerationWithPiGemma", small_paligemma)
    monkeypatch.setattr(theirs, "PiGemmaForCausalLM", small_expert)


def tokenize(texts, max_length, **_):
    """Stands in for the gated tokenizer, and cuts and pads as it does."""
    (ids,) = SentencePieceProcessor(model_proto=sentencepiece_model()).encode(texts, add_bos=True)
    padded = torch.tensor([(ids + [0] * max_length)[:max_length]])
    return {"input_ids": padded, "attention_mask": padded > 0}


def in_lerobots_keys(observation):
    images = {
        f"observation.images.{name}": as_unit_tensor(each) for name, each in observation["images"].items()
    }
    return images | {
        "observation.state": torch.from_numpy(observation["state"]),
        "task": observation["prompt"],
    }


def lerobots_actions(folder, observation, noise):
    """By the example in the docs, with LeRobot's own noise replaced."""
    from lerobot.policies.pi05.modeling_pi05 import PI05Pytorch

    page = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(from lerobot.*?)```", page, re.DOTALL)
    names = {"folder": str(folder), "observation": in_lerobots_keys(observation)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PI05Pytorch, "sample_noise", lambda *_: torch.from_numpy(noise)[None])
        exec(example, names)
    return names["actions"][0].numpy()


def assert_same_actions(file, observation):
    policy = load_policy(file, device="cpu")
    noise = random_noise(policy.noise_shape)
    found = lerobots_actions(export_file(file, "lerobot"), observation, noise)
    np.testing.assert_allclose(found, policy.infer(observation, noise)["actions"], atol=1e-4)


@pytest.mark.parametrize("case", ROBOTS)
def test_lerobot_gives_the_same_actions(case, published, capsys):
    robot = make_robot(**ROBOTS[case])
    assert_same_actions(published(robot, ema=True), random_observation(robot))
    assert "All keys loaded successfully" in capsys.readouterr().out


def test_with_merged_adapters_and_a_missing_camera(published):
    robot = make_robot(actions=DELTAS)
    observation = random_observation(robot)
    del observation["images"]["cam_left_wrist"]
    assert_same_actions(published(robot, mode="lora"), observation)


@pytest.mark.parametrize(("stored", "sent"), [((24, 32), (240, 320)), ((300, 400), (300, 400))])
def test_large_frames_are_shrunk_with_antialiasing(stored, sent, published):
    from lerobot.processor import PolicyProcessorPipeline

    file = published(make_robot(actions=DELTAS, cameras={"top": stored}))
    before = PolicyProcessorPipeline.from_pretrained(export_file(file, "lerobot"), "policy_preprocessor.json")
    stripes = (torch.arange(sent[1]) % 4 == 0).float().expand(3, *sent)
    given = {"observation.state": torch.zeros(14), "observation.images.top": stripes, "task": "lift"}
    seen = before(given)["observation.images.top"]
    assert seen.shape[-1] == min(stored[1], load_policy(file, device="cpu")._model.image_size)
    assert (seen[..., 1:-1] - 0.25).abs().max() < 0.25


def test_select_action_adds_relative_actions_to_the_state_that_they_were_planned_from(published, monkeypatch):
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.pi05.modeling_pi05 import PI05Policy, PI05Pytorch

    robot = make_robot(actions=DELTAS)
    folder = export_file(file := published(robot), "lerobot")
    ours, theirs = load_policy(file, device="cpu"), PI05Policy.from_pretrained(folder)
    before, after = make_pre_post_processors(theirs.config, folder)
    noise = random_noise(ours.noise_shape)
    monkeypatch.setattr(PI05Pytorch, "sample_noise", lambda *_: torch.from_numpy(noise)[None])
    for tick in range(2):
        observation = random_observation(robot, tick)
        played = after(theirs.select_action(before(in_lerobots_keys(observation))))[0]
        np.testing.assert_allclose(played, ours.infer(observation, noise)["actions"][0], atol=1e-4)


def test_a_policy_that_lerobot_saved_loads_as_starting_weights(published, tmp_path):
    from lerobot.policies.pi05 import PI05Policy

    file = published(make_robot(actions=DELTAS))
    PI05Policy.from_pretrained(export_file(file, "lerobot")).save_pretrained(tmp_path / "saved")
    model = read_model_file(file).model()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data.zero_()
    load_weights(model.settings.model_copy(update={"weights": str(tmp_path / "saved")}), model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_lerobots_trained_chunking_continues_a_chunk_as_egopipe_does(published):
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.pi05 import PI05Policy
    from lerobot.policies.rtc.configuration_rtc import RTCConfig

    robot = make_robot(actions={"horizon": 6})
    folder = export_file(file := published(robot, max_delay=2), "lerobot")
    ours, theirs = load_policy(file, device="cpu"), PI05Policy.from_pretrained(folder)
    theirs.config.rtc_config = RTCConfig(mode="trained", execution_horizon=4)
    theirs.init_rtc_processor()
    before, after = make_pre_post_processors(theirs.config, folder)
    observation, noise = random_observation(robot), random_noise(ours.noise_shape)
    batch, given = before(in_lerobots_keys(observation)), {"noise": torch.from_numpy(noise)[None]}
    left = theirs.predict_action_chunk(batch, **given)[:, 2:]
    found = theirs.predict_action_chunk(batch, inference_delay=2, prev_chunk_left_over=left[0], **given)
    expected = ours.infer(observation, noise, previous=after(left)[0].numpy(), delay=2, chunking="trained")
    np.testing.assert_allclose(after(found)[0], expected["actions"], atol=1e-4)


def test_stock_lerobot_refuses_a_nonstandard_export_and_does_not_run_random_weights(tmp_path):
    from lerobot.policies.pi05 import PI05Policy
    from lerobot.processor import PolicyProcessorPipeline

    file = write_model(tmp_path / "model.ckpt", [make_robot(actions=DELTAS)])
    out = export_file(file, "lerobot", "--nonstandard")
    with pytest.raises(Exception, match="PI05Config") as caught:
        PI05Policy.from_pretrained(out)
    assert "Invalid paligemma_variant: egopipe_tiny" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(ValueError, match="tokenizer"):
        PolicyProcessorPipeline.from_pretrained(out, "policy_preprocessor.json")
