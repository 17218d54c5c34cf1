"""LeRobot's policies through egopipe's stages, and back into stock LeRobot."""

import json
import re
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from safetensors.torch import load_file, save_file

from egopipe import load_policy
from egopipe.base.errors import InputError
from egopipe.config.runs import RunConfig
from egopipe.models.interface import Embodiment
from egopipe.policy.model_file import read_model_file
from egopipe_client import Client
from tests.support.files import ROOT, edit_json
from tests.support.lerobot import TASKS
from tests.support.lerobot_policies import SMALL, model_section, moment
from tests.support.models import random_noise
from tests.support.projects import SMALL as COMPACT
from tests.support.rollouts import plain_episode
from tests.support.serving import serving
from tests.support.training import assert_identical, crash, make_trainer, options, outputs, train

ARM = Embodiment("arm", ("top",), 6, 6, 7, frame_sizes={"top": (48, 64)})


def seen(frame, scale=1):
    state, images = moment(1, frame)
    larger = {name: image.repeat(scale, 0).repeat(scale, 1) for name, image in images.items()}
    return {"state": state, "images": larger, "prompt": TASKS[1]}


def stock_actions(folder, episode, **noise):
    """Step through LeRobot's own loader and `select_action`, as its tools do."""
    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    before, after = make_pre_post_processors(config, folder)
    for each in episode:
        batch = {"observation.state": torch.from_numpy(each["state"]), "task": each["prompt"]}
        for name, image in each["images"].items():
            batch[f"observation.images.{name}"] = torch.from_numpy(image).permute(2, 0, 1) / 255
        if "action" in getattr(policy, "_queues", ()):
            policy._queues["action"].clear()
        first = policy.select_action(before(batch), **noise)
    rest = [policy.select_action(before(batch)) for _ in range(config.n_action_steps - 1)]
    return torch.cat([after(action) for action in (first, *rest)]).numpy()


@pytest.mark.setting("runs.*.model.weights")
@pytest.mark.parametrize("policy", SMALL)
def test_a_run_resumes_exactly_and_reaches_stock_lerobot_and_a_new_run(arm, policy, mishaps):
    if policy == "diffusion":  # whose later noise LeRobot would draw by itself
        arm.edit("runs.diffusion.model.settings.noise_scheduler_type", "DDIM")
    settings = ["train.save_every=2", "train.snapshot_every=4", "augment.brightness=0.2"]
    straight = train(arm, *settings, run=policy)
    shutil.rmtree(arm.root / "results" / policy)
    mishaps[4] = crash
    train(arm, *settings, run=policy, status=1)
    assert_identical(train(arm, *settings, run=policy), straight)

    snapshot = arm.root / f"results/{policy}/snapshots/step-4.ckpt"
    export = ["export", "--checkpoint", snapshot, "--format", "lerobot", "--out", "stock"]
    if policy == "smolvla":  # its VLM is a local folder here, whose path the export must hold
        assert "vlm_model_name" in arm.say(*export, status=2)
        export.append("--nonstandard")
    arm.say(*export)
    folder, ours = arm.root / "stock", load_policy(snapshot, device="cpu")
    assert not any("egopipe" in file.read_text() for file in folder.glob("[cp]*.json"))
    noise = None if policy == "act" else random_noise(ours.noise_shape)
    given = {} if noise is None else {"noise": torch.from_numpy(noise)[None]}
    frames = range(3, 3 + len(ours.history))
    expected = ours.infer(ours.with_past([seen(frame) for frame in frames]), noise)["actions"][:8]
    np.testing.assert_allclose(stock_actions(folder, map(seen, frames), **given), expected, atol=1e-3)
    from_larger = stock_actions(folder, [seen(frame, scale=4) for frame in frames], **given)
    np.testing.assert_allclose(from_larger, expected, atol=0.5)

    arm.edit(f"runs.{policy}.model", {"name": "lerobot", "policy": policy, "weights": "stock"})
    again = make_trainer(arm, run=policy).model.state_dict()
    torch.testing.assert_close(again, straight[0]["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["diffusion", "smolvla"])
def test_a_model_file_is_evaluated_and_served_without_the_files_that_it_came_from(arm, vlm, policy):
    arm.edit(f"runs.{policy}.model", model_section(policy, shutil.copytree(vlm, arm.root / "vlm")))
    arm.edit("datasets.coded.actions.delta", "0-4")
    assert "hold" in arm.say("evaluate", "--run", policy)
    shutil.rmtree(arm.root / "vlm")
    file = arm.root / f"results/{policy}/model.ckpt"
    loaded = load_policy(file, device="cpu")
    observations = [loaded.with_past([seen(frame), seen(frame + 1)]) for frame in (0, 5)]
    noise = random_noise((2, *loaded.noise_shape))
    together = loaded.infer_batch(observations, noise)
    np.testing.assert_allclose(loaded.infer(observations[1], noise[1])["actions"], together[1], atol=1e-3)

    with serving(file) as url, Client(url, on_warning="log", hold="last", max_step=np.inf) as client:
        assert client.metadata["horizon"] == together.shape[1] == {"diffusion": 7, "smolvla": 8}[policy]
        assert client.step(seen(0)).shape == (6,)


def test_smolvla_does_not_train_on_a_frozen_random_vlm(arm):
    arm.edit("runs.smolvla.model.settings.load_vlm_weights", False)
    assert "load_vlm_weights" in arm.say("train", "--run", "smolvla", status=2)
    thawed = (f"model.settings.{key}=false" for key in ("train_expert_only", "freeze_vision_encoder"))
    train(arm, "train.steps=1", *thawed, run="smolvla")


def test_smolvla_is_guided_towards_the_previous_chunk(arm):
    train(arm, "train.steps=1", "model.settings.num_steps=10", run="smolvla")
    policy = load_policy(arm.root / "results/smolvla/model.ckpt", device="cpu")
    noise, previous = random_noise(policy.noise_shape), np.array([moment(1, n)[0] for n in range(1, 9)])
    plain = policy.infer(seen(0), noise)["actions"]
    guided = policy.infer(seen(0), noise, previous=previous, delay=2)["actions"]
    assert np.abs(guided - previous)[2:4].mean() < np.abs(plain - previous)[2:4].mean() / 2


def test_an_abtest_compares_act_with_compact_by_their_actions(arm):
    test = {"run": "act", "seeds": 2, "both": {"train.steps": 1, "train.batch_size": 2}}
    arm.edit("abtests.models", test | {"b": {"model": COMPACT["model"]}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("egopipe.stages.compare.abtest.measure.ROUNDS", 2)
        arm.say("abtest", "--name", "models", "--threads", 1)
    result = json.loads((arm.root / "results/abtests/models/result.json").read_text())
    assert result["action_error"]["taken_on"] == [{"dataset": "coded", "episodes": ["1"], "frames": 8}]
    assert result["differences"]["model.name"] == {"a": "lerobot", "b": "compact"}
    assert all(row["a"] > 0 and row["b"] > 0 for row in result["seeds"])


def test_smolvlas_vlm_starts_from_the_first_layers_of_the_named_one(arm, vlm):
    loaded = make_trainer(arm, run="smolvla").model.policy.model.vlm_with_expert.vlm.state_dict()
    stored = {
        name: each for name, each in load_file(vlm / "model.safetensors").items() if ".layers.2." not in name
    }
    torch.testing.assert_close(dict(loaded), stored, rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["act", "diffusion"])
def test_the_resnet_starts_from_the_hubs_copy_of_torchvisions_weights(arm, policy, monkeypatch):
    import torchvision

    published = torchvision.models.resnet18().eval()
    published.bn1.running_mean.uniform_()
    save_file(published.state_dict(), file := arm.root / "resnet.safetensors")
    files = {("timm/resnet18.tv_in1k", "model.safetensors"): file}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name, **options: files[name])
    arm.edit(f"runs.{policy}.model.settings.pretrained_backbone_weights", "ResNet18_Weights.IMAGENET1K_V1")
    images = torch.rand(1, 3, 48, 64)
    expected = torch.nn.Sequential(*list(published.children())[:-2])(images)
    for backbone in make_trainer(arm, run=policy).model.eval().backbones():
        found = backbone(images)
        torch.testing.assert_close(found["feature_map"] if policy == "act" else found, expected)


def test_weights_that_do_not_fit_are_refused(arm):
    export = ["export", "--run", "smolvla", "--format", "lerobot", "--out", "stock"]
    assert "vlm_model_name is a folder" in " ".join(arm.say(*export, status=2).split())
    arm.say(*export, "--nonstandard")
    file = arm.root / "stock/model.safetensors"
    tensors = load_file(file)

    def refusal(*settings, run="smolvla"):
        return arm.say("train", "--run", run, *options(run, ["model.weights=stock", *settings]), status=2)

    message = refusal("model.weights=stock/model.safetensors")
    assert "is a file" in message and "weights need" in message
    text = refusal(run="act")
    assert "model.policy is act" in text and "to smolvla" in text
    output = refusal("model.settings.max_state_dim=8")
    assert "state_proj.weight is [32, 32]" in output and "[32, 8]" in output
    tensors["model.other.bias"] = tensors.pop("model.state_proj.bias")
    save_file(tensors, file)
    assert "model.state_proj.bias is missing; model.other.bias is unexpected" in refusal()
    file.write_bytes(file.read_bytes()[:100])
    assert "is not a whole safetensors file" in refusal()
    edit_json(arm.root / "stock/config.json", new_layer=True)
    assert "has the settings new_layer" in refusal()


def test_a_fine_tune_keeps_the_network_and_the_cameras_places_of_lerobots_own_training(arm, tool, capfd):
    small = SMALL["diffusion"] | {
        "horizon": 8,
        "n_action_steps": 4,
        "prediction_type": "sample",
        "push_to_hub": False,
    }
    flags = [f"--policy.{key}={json.dumps(value).strip(chr(34))}" for key, value in small.items()]
    flags += [
        "--dataset.repo_id=local/arm",
        f"--dataset.root={arm.source}",
        f"--output_dir={arm.root / 'theirs'}",
    ]
    tool("lerobot-train", "--policy.type=diffusion", *flags, "--steps=1", "--batch_size=2", "--num_workers=0")
    folder = "theirs/checkpoints/000001/pretrained_model"
    arm.edit("runs.diffusion.model", {"name": "lerobot", "policy": "diffusion", "weights": folder})
    arm.edit("datasets.coded.rename_cameras", {"top": "zenith"})
    loaded = make_trainer(arm, run="diffusion").model
    assert (loaded.cameras("coded"), loaded.config.prediction_type) == (("zenith", "wrist"), "sample")
    message = capfd.readouterr().err
    assert "camera top" in message and "has zenith" in message
    theirs = load_file(arm.root / folder / "model.safetensors")
    torch.testing.assert_close(dict(loaded.policy.state_dict()), theirs, rtol=0, atol=0)

    forgetful = RunConfig(datasets="coded", model=model_section("diffusion", None)).model
    with torch.device("meta"), pytest.raises(InputError, match="init_from has prediction_type sample"):
        forgetful.build([replace(loaded.embodiment, cameras=("zenith", "wrist"))], {}).remap_state_dict(
            {}, loaded.assets()
        )

    edit_json(arm.root / folder / "config.json", clip_sample=False)
    assert "has `clip_sample: false`" in arm.say("train", "--run", "diffusion", status=2)


def test_episodes_that_are_all_dropped_name_the_setting(arm):
    setting = options("diffusion", ["model.settings.drop_n_last_frames=15"])
    assert "Lower model.settings.drop_n_last_frames" in arm.say(
        "train", "--run", "diffusion", *setting, status=2
    )


def test_a_policy_is_profiled(arm):
    arm.edit("runs.smolvla.profile", {"variants": [], "warmup": 1, "steps": 1, "traced_steps": 1})
    assert re.search(r"forward +[0-9.]+ +[1-9][0-9]{2,} ", arm.say("profile", "--run", "smolvla"))


@pytest.mark.long
def test_diffusion_policy_is_rolled_out_in_push_t_as_a_plain_loop_would(arm, recordings):
    source = {"source": str(recordings / "pusht.zarr"), "state": ["state[0:2]"], "fps": 10}
    arm.edit("datasets.coded", source | {"actions": {"horizon": 8}})
    protocol = {"env": "pusht", "episodes": 1, "seed": 3, "max_steps": 30, "execute": 3, "batch": 1}
    arm.edit("runs.diffusion.rollout", protocol)
    arm.say("rollout", "--run", "diffusion")
    policy = load_policy(arm.root / "results/diffusion/model.ckpt", device="cpu", seed=3)
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos", max_episode_steps=30)
    _, rewards, _ = plain_episode(
        policy, env, 3, lambda seen, _: {"state": seen["agent_pos"], "images": {"img": seen["pixels"]}}
    )
    (episode,) = json.loads((arm.root / "results/diffusion/rollout.json").read_text())["episodes"]
    assert episode["score"] == pytest.approx(max(rewards))


def test_a_model_file_cannot_make_transformers_fetch_code(arm):
    train(arm, "train.steps=1", run="smolvla")
    content = read_model_file(arm.root / "results/smolvla/model.ckpt")
    config = json.loads(content.assets["vlm/config.json"])
    config["text_config"]["auto_map"] = {"AutoModel": "someone/code--module.Model"}
    content.assets["vlm/config.json"] = json.dumps(config).encode()
    with pytest.raises(InputError, match="set auto_map, which could load code"):
        content.model()


@pytest.mark.parametrize(
    ("policy", "settings", "robots", "message"),
    [
        ("act", {"latent_dim": "wide"}, [ARM], "model.settings.latent_dim:.*integer"),
        (
            "act",
            {"n_heads": 3},
            [ARM],
            "ACT cannot be built.*48x64: embed_dim",
        ),
        ("act", {"n_action_steps": 8}, [ARM], "n_action_steps is 8.*only 7 steps"),
        ("diffusion", {"num_inference_steps": 7}, [ARM], "cannot be larger than"),
        (
            "act",
            {},
            [ARM, Embodiment("other", ("top",), 6, 7, 7, None, ARM.frame_sizes)],
            "action widths: 6 and 7",
        ),
        ("act", {}, [Embodiment("blind", (), 6, 6, 7)], "needs a camera.*blind"),
    ],
)
def test_what_lerobot_cannot_build_is_explained(policy, settings, robots, message):
    run = RunConfig(datasets="arm", model=model_section(policy, None, **settings))
    with pytest.raises(InputError, match=message), torch.device("meta"):
        run.model.build(robots, {})


@pytest.mark.long
@pytest.mark.parametrize("policy", SMALL)
def test_compiling_changes_no_loss(arm, policy):
    plain = ["train.steps=2", *["model.settings.dropout=0"] * (policy == "act")]
    _, eager = train(arm, *plain, run=policy)
    model, compiled = train(arm, *plain, "train.compile.enabled=true", run=policy)
    assert model["provenance"]["compilation"]["graphs"] > 0
    assert model["provenance"]["compilation"]["graph_breaks"] == 0
    assert compiled["loss"][1] == pytest.approx(eager["loss"][1], rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_smolvla_as_one_does(arm, strategy):
    whole = ["model.settings.chunk_size=1", "train.batch_size=4"]  # so that no step is masked
    _, alone = train(arm, *whole, run="smolvla")
    settings = options("smolvla", [*whole, f"train.strategy={strategy}"])
    arm.run("egopipe", "train", "--run", "smolvla", "--force", "--devices", 2, *settings)
    assert outputs(arm, "smolvla")[1]["loss"] == pytest.approx(alone["loss"], rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("policy", SMALL)
def test_training_and_sampling_run_on_the_null_device(arm, policy):
    printed = arm.run("tests.null_gpu", "egopipe", "evaluate", "--run", policy, env={"PYTHONPATH": str(ROOT)})
    assert "Training on null sm_90 in bfloat16" in printed
    assert (arm.root / f"results/{policy}/eval.json").exists()
