"""The code that only a GPU runs. The device returns zeros, so these tests see only what is done."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.full_size import CASES, trainer_for
from egopipe import InputError, load_policy
from egopipe.base import devices
from egopipe.cli import main
from egopipe.commands.doctor import cases as device_cases
from egopipe.commands.doctor.cases import Case
from egopipe.models import layers
from egopipe.models.layers import attention
from egopipe.policy.sampling import EagerSampling
from egopipe.training import initial_model
from egopipe.training.checkpoints import Checkpoints
from egopipe.training.memory import DoesNotFit, explaining_full_memory
from egopipe.training.trainer import Trainer
from egopipe.training.world import World
from tests import null_gpu
from tests.null_gpu.stand_ins import first_of
from tests.support.models import make_robot, random_observation, write_model
from tests.support.projects import Project

GPU = World(torch.device("cuda", 0))


def trainer_of(dataset, model="pi05", model_settings=None, world=GPU, **train):
    return Trainer(Case(model, "", train, model_settings or {}).run(), [dataset], world)


def third_step(trainer):
    (batch,) = trainer.inputs(0, 1)
    trainer.step(0, batch)
    trainer.step(1, batch)
    return null_gpu.counted(partial(trainer.step, 2, batch))


@pytest.mark.setting("runs.*.train.fast_paths")
@pytest.mark.parametrize("model", ["pi05", "hpt", "compact"])
def test_fast_paths_turn_a_step_into_one_graph(dataset, capsys, model):
    fast, plain = (third_step(trainer_of(dataset, model, fast_paths=on)) for on in (True, False))
    assert (fast["graphs"], plain["graphs"], fast["syncs"], plain["syncs"]) == (1, 0, 0, 0)
    assert fast["launches"] < plain["launches"] - 100
    said = capsys.readouterr().err
    assert "null sm_90 in bfloat16" in said and "fused update, working weights," in said
    assert "Training on null sm_90 in bfloat16.\n" in said


@pytest.mark.parametrize("train", [{"precision": "float16"}, {"precision": "tf32"}, {"optimizer": "muon"}])
def test_other_arithmetic_never_waits_for_the_device(dataset, train):
    counts = third_step(trainer_of(dataset, "hpt", accumulate=2, **train))
    assert (counts["graphs"], counts["syncs"]) == (1, 0)


def test_tf32_is_on_during_a_pass_and_only_then(dataset):
    trainer, seen = trainer_of(dataset, precision="tf32"), []
    trainer.model.register_forward_hook(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    third_step(trainer)
    assert (set(seen), torch.get_float32_matmul_precision()) == ({"high"}, "highest")
    assert torch.backends.cuda.matmul.fp32_precision == "none"  # a new process's, as Inductor's cache needs


@pytest.mark.parametrize(("model", "precision"), [("hpt", "float16"), ("pi05", "float32")])
def test_a_card_without_bfloat16(dataset, monkeypatch, model, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    trainer = trainer_of(dataset, model)
    assert (trainer.precision, trainer.fast_paths.fused_update) == (precision, False)
    assert third_step(trainer)["graphs"] == 1


def test_a_card_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (6, 1))
    with pytest.raises(InputError, match=r"no kernels for cuda:0.*\(sm_61\).*sm_75"):
        devices.usable_device("auto")


def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["0"])
    assert devices.usable_device("auto").type == "cpu"
    assert "torch cannot use it" in capsys.readouterr().err


def test_a_rank_makes_no_context_on_another_ranks_gpu(tmp_path):
    (tmp_path / "second_rank.py").write_text(
        "import torch\n"
        "from egopipe import DevicePrefetcher\n"
        "from tests import null_gpu\n"
        "torch.cuda.set_device(1)\n"
        "list(DevicePrefetcher([torch.ones(3)] * 3, 'cuda:1'))\n"
        "print(bin(null_gpu.variable('contexts').value))\n"
    )
    environment = os.environ | {"NULL_GPU_COUNT": "2", "PYTHONPATH": os.curdir}
    assert (
        subprocess.check_output([sys.executable, tmp_path / "second_rank.py"], env=environment) == b"0b10\n"
    )


@pytest.mark.parametrize(
    ("head_size", "is_masked", "uses_cudnn"), [(64, True, False), (256, True, True), (64, False, True)]
)
def test_masked_attention_with_small_heads_stays_away_from_cudnn(head_size, is_masked, uses_cudnn):
    heads = torch.ones(2, 1, 320, head_size, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    mask = heads.new_zeros(2, 1, 1, 320) if is_masked else None
    assert ("Cudnn" in attention(heads, heads, heads, mask).grad_fn.name()) == uses_cudnn


@pytest.mark.parametrize(("hopper", "heads"), [(9, 1), (0, 8)])
def test_heads_stay_apart_where_cudnn_does_not_take_them(monkeypatch, hopper, heads):
    seen = []
    monkeypatch.setattr(layers, "_HOPPER", hopper)
    monkeypatch.setattr(layers, "attention", lambda *each: seen.append(each[1].shape[1]) or attention(*each))
    keys = torch.ones(2, 320, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    queries, bias = keys.new_ones(2, 320, 8, 256), keys.new_zeros(2, 1, 1, 320)
    layers.attention_to_shared_keys(queries, keys, keys, bias).sum().backward()
    assert (seen, keys.grad.shape) == ([heads], keys.shape)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    null_gpu.variable("bytes").value = 24 * 10**9
    monkeypatch.setattr(initial_model, "load_starting_weights", None)
    case = CASES["full.yaml"]
    with pytest.raises(
        DoesNotFit,
        match=r"need 56.5 GB.*cuda:0 \(null sm_90\).*2\d.\d GB free.*adamw8bit and train.ema: null.*lora",
    ):
        Trainer(case.run(), [case.dataset(tmp_path)], GPU)


def test_a_pass_that_does_not_fit_names_the_setting(tmp_path):
    case = CASES["full.yaml"]
    run = case.run(micro_batch=32, compile={"enabled": False})
    with pytest.raises(DoesNotFit, match=r"Lower train\.micro_batch"), explaining_full_memory(run, GPU):
        third_step(trainer_for(run, case.dataset(tmp_path), GPU))


def test_graphs_make_room_for_a_pass_of_other_shapes_and_are_recorded_again(tmp_path):
    case = CASES["pi05-one-camera"]
    trainer = trainer_for(
        case.run(batch_size=19, accumulate=2, ema=0.99, compile={"enabled": False}),
        case.dataset(tmp_path),
        GPU,
    )
    (batch,) = trainer.inputs(0, 1)
    for step in range(2):
        trainer.step(step, batch[1:] * 2)
    (first,) = trainer.captured.graphs
    trainer.step(2, batch[:1] * 2)
    assert first not in trainer.captured.graphs
    trainer.step(3, batch)
    assert null_gpu.counted(partial(trainer.step, 4, batch))["graphs"] == 2
    trainer.held_out_loss()


@pytest.mark.parametrize(("batch_size", "passes"), [(8, 2), (4, 1)])
def test_graphs_of_ever_longer_prompts_do_not_fill_the_memory(tmp_path, batch_size, passes):
    case = CASES["pi05-one-camera"]
    run = case.run(batch_size=batch_size, accumulate=passes, ema=0.99, compile={"enabled": False})
    trainer = trainer_for(run, case.dataset(tmp_path), GPU)
    (batch,) = trainer.inputs(0, 1)
    for step in range(12):
        trainer.step(step, batch)
        for (each,) in batch if step % 2 else ():
            context = each.observation.context
            context["ids"] = torch.nn.functional.pad(context["ids"], (0, 16))
    assert trainer.captured.graphs


def test_a_pass_that_cannot_be_recorded_runs_plainly(dataset, capsys):
    null_gpu.variable("capture_fails").value = 1
    trainer = trainer_of(dataset, "hpt", {"dropout": 0.1})
    third_step(trainer)
    counts = third_step(trainer)
    assert (counts["graphs"], counts["launches"] > 100) == (0, True)
    said = capsys.readouterr().err
    assert said.count("step graphs could not be recorded") == said.count("A pass could not be recorded") == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cuda_graph_mode_with_checkpointing_compiles_without_graphs_of_its_own(dataset, monkeypatch, ranks):
    modes = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _, mode, dynamic: modes.append(mode))
    compiling = {"enabled": True, "mode": "reduce-overhead"}
    with first_of(ranks) as world:
        trainer_of(dataset, "pi05", {"activation_checkpointing": True}, world, compile=compiling)
    assert set(modes) == {"default"}


def test_a_checkpoint_of_the_fast_paths_opens_without_them(dataset, tmp_path):
    fast, plain = trainer_of(dataset), trainer_of(dataset, world=World(torch.device("cpu")))
    third_step(fast)
    Checkpoints(tmp_path, 1, GPU).save(3, fast.tensors())
    plain.restore(Checkpoints(tmp_path, 1, plain.world), 3)
    assert not any(tensor.any() for tensor in plain.tensors().values())


@pytest.mark.parametrize("fault", [None, "differs from the plain one", "could not be made"])
def test_a_captured_sampler_that_is_faulty_gives_way(tmp_path, monkeypatch, capsys, fault):
    policy, observation = load_policy(write_model(tmp_path / "model.ckpt")), random_observation(make_robot())
    if fault == "could not be made":
        null_gpu.variable("capture_fails").value = 1
    elif fault:
        plain = EagerSampling.__call__
        monkeypatch.setattr(EagerSampling, "__call__", lambda *arguments: plain(*arguments) + 0.1)
    first = policy.infer(observation)["actions"]
    assert null_gpu.counted(partial(policy.infer, observation))["graphs"] == (0 if fault else 1)
    assert np.array_equal(policy.infer(observation)["actions"], first)
    said = capsys.readouterr().err
    assert (fault in said and said.count("the plain one takes over") == 1) if fault else not said


@pytest.mark.parametrize("name", ["pi05", "hpt", "compact"])
def test_only_a_guided_request_does_without_a_graph(tmp_path, name):
    assets = {"tasks.json": b'["uncap the pen"]'} if name == "compact" else {}
    policy = load_policy(write_model(tmp_path / "model.ckpt", name=name, assets=assets, max_delay=2))
    infer = partial(policy.infer, random_observation(make_robot()))
    requests = [infer]
    for chunking, delay in ("guided", 1), ("trained", 1), ("trained", 2):
        requests.append(partial(infer, previous=np.zeros((3, 14)), delay=delay, chunking=chunking))
    for request in requests[:3]:
        request()
    assert [null_gpu.counted(request)["graphs"] for request in requests] == [1, 0, 1, 1]
    assert len(policy.sampling.graphs) == 2


def test_the_environment_turns_the_fast_paths_off_for_any_model(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("EGOPIPE_FAST_PATHS", "0")
    assert type(load_policy(write_model(tmp_path / "model.ckpt")).sampling) is EagerSampling
    assert not trainer_of(dataset).fast_paths.names()


def test_the_doctor_finds_that_this_device_computes_nothing(monkeypatch, capsys):
    cases = device_cases.cases(has_bfloat16=True, can_compile=False)
    monkeypatch.setattr(device_cases, "cases", lambda *_: cases)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "--gpu"])
    said = capsys.readouterr().out
    # In float16, gradients of zero over a loss scale of zero stop the comparison sooner.
    against_the_cpu = sum(not case.draws_on_device for case in cases)
    assert said.count("a difference of 1 in the loss") == against_the_cpu - 1 == said.count("PROBLEM") - 1
    assert "dropout and augmentation: step graphs 0, resident frames 0" in said
    assert "flash attention, fused update, resident frames, step graphs, token rows, working weights" in said


def test_the_stages_run_and_a_profile_without_cupti_breaks_its_budget(tmp_path, capsys):
    project = Project.create(tmp_path / "project")
    for stage in "train", "evaluate":
        assert project.call(stage, "--run", "pi05") == 0
    assert "Training on null sm_90" in capsys.readouterr().err

    settings = ["variants=batched", "max_launches=1000", "steps=2", "warmup=1", "traced_steps=1"]
    options = [f"--set=runs.pi05.profile.{each}" for each in settings]
    assert project.call("profile", "--run", "pi05", *options) == 1
    result = json.loads((project.root / "results/pi05/profile.json").read_text())
    assert (result["kernel_launches_per_step"], result["bound"]) == (None, "unknown")
    assert result["roofline_ms"] == pytest.approx(sum(result["roofline_ms_by_kind"].values()))
    assert "max_launches cannot be checked" in capsys.readouterr().err
    assert "Roofline of the batched step" in (project.root / "results/pi05/profile.html").read_text()
