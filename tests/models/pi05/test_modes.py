"""What trains, in which precision, and what the loss counts."""

from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from egopipe.config.runs import RunConfig
from egopipe.models.pi05.lora import LoraLinear, merge_lora
from egopipe.models.pi05.model import Pi05
from egopipe.models.pi05.settings import Pi05Settings
from tests.support.pi05 import ALOHA, gradients, random_batch, random_model, relative_error

MODES = ["full", "expert_only", "lora"]


def on_meta(assets=None, **settings):
    with torch.device("meta"):
        return Pi05(Pi05Settings(**settings), [ALOHA], assets or {})


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def trainable_count(**settings):
    return sum(each.numel() for each in trainable(on_meta(weights="random", **settings)).values())


@pytest.mark.setting("runs.*.model.size", "runs.*.model.mode")
def test_base_trains_the_published_parameters_in_each_mode():
    vision, expert, action_and_time = 412_442_352 + 2_361_344, 311_427_072 + 116_505_600, 2_165_792

    def adapters(rank, width, mlp):
        query_and_output, key_and_value, three_mlp = 16 * (width + 256), 2 * (width + 256), 3 * (width + mlp)
        return rank * (query_and_output + key_and_value + three_mlp)

    lora = 17 * adapters(16, 2048, 16384) + 16 * 2 * (2048 + 256) + 18 * adapters(32, 1024, 4096)
    assert trainable_count(size="base") == 3_244_377_872
    assert trainable_count(size="base", mode="expert_only") == expert + action_and_time
    assert trainable_count(size="base", mode="lora") == vision + action_and_time + lora
    assert trainable_count(size="tiny") < 1e6 < trainable_count(size="small") < 1e8


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("present", [None, {}], ids=["cameras", "a batch without a frame"])
def test_the_loss_reaches_every_trainable_parameter(mode, present):
    model = random_model(mode=mode)
    assert gradients(model, random_batch(model, present=present)).keys() == trainable(model).keys()


@pytest.mark.parametrize("mode", MODES)
def test_a_model_built_on_meta_is_complete_once_its_state_is_assigned(mode):
    model = random_model(mode=mode)
    rebuilt = on_meta(model.assets(), mode=mode)
    rebuilt.load_state_dict(model.state_dict(), assign=True)
    batch = random_batch(model)
    assert torch.equal(batch.actions(rebuilt), batch.actions(model))


def test_merged_adapters_give_a_full_model_that_acts_the_same():
    adapted = random_model(mode="lora")
    batch = random_batch(adapted)
    expected = batch.actions(adapted)
    full = random_model()
    full.load_state_dict(
        {name: each for name, each in adapted.state_dict().items() if not adapted.is_adapter(name)}
    )
    assert relative_error(batch.actions(full), expected) > 0.01

    merge_lora(adapted)
    full.load_state_dict(adapted.state_dict())
    assert relative_error(batch.actions(full), expected) < 1e-5


def test_each_head_has_an_adapter_of_its_own():
    inputs, weight = torch.randn(5, 12), torch.nn.Parameter(torch.zeros(12, 12))
    query = LoraLinear(weight, rank=2, output_heads=3)
    by_head = torch.einsum("bi,hri,hor->bho", inputs, query.lora_in.view(3, 2, 12), query.lora_out)
    assert relative_error(query(inputs), by_head.flatten(1)) < 1e-5

    output = LoraLinear(weight, rank=2, input_heads=3)
    summed = torch.einsum(
        "bhi,hri,ohr->bo", inputs.view(5, 3, 4), output.lora_in, output.lora_out.view(12, 3, 2)
    )
    assert relative_error(output(inputs), summed) < 1e-5


@pytest.mark.setting("runs.*.model.lora_rank")
def test_the_rank_bounds_the_correction_and_needs_lora_mode():
    model = random_model(mode="lora", lora_rank=3)
    for stream, rank in [(model.prefix, 3), (model.expert, 6)]:
        adapter = stream.blocks[0].mlp.up
        assert torch.linalg.matrix_rank(adapter.merged().weight - adapter.weight) == rank
    with pytest.raises(ValidationError, match="unless mode is lora"):
        Pi05Settings(lora_rank=3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_compute_with_bfloat16_frozen_weights_stays_near_float32(mode, device):
    model = random_model(mode=mode).to(device)
    batch = random_batch(model, device=device)
    expected_losses, expected_actions = batch.losses(model), batch.actions(model)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        losses, actions = batch.losses(model), batch.actions(model)
    losses.mean().backward()

    assert losses.dtype == actions.dtype == torch.float32
    assert 0 < relative_error(losses, expected_losses) < 0.02
    assert relative_error(actions, expected_actions) < 0.03
    assert all(each.grad.dtype == torch.float32 for each in trainable(model).values())


@pytest.mark.setting("runs.*.model.activation_checkpointing")
@pytest.mark.parametrize("mode", MODES)
def test_activation_checkpointing_keeps_less_and_changes_no_gradient(mode):
    def step(recompute):
        model = random_model(mode=mode, activation_checkpointing=recompute)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            return gradients(model, random_batch(model)), sum(kept)

    (plain, kept_plainly), (recomputed, kept_recomputing) = step(False), step(True)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)
    assert kept_recomputing < kept_plainly / 2


def squared_errors(model, batch):
    velocities = []
    with model.expert.register_forward_hook(lambda module, inputs, output: velocities.append(output)):
        batch.losses(model)
    target = batch.example.draws["noise"].clone()
    target[:, :, : ALOHA.action_dim] -= batch.example.actions
    return (velocities[0] - target).square()


@pytest.mark.setting("runs.*.model.mask_padded_steps", "runs.*.model.mask_padded_dims")
@pytest.mark.parametrize("mask_steps", [False, True])
@pytest.mark.parametrize("mask_dims", [False, True])
def test_masks_choose_what_the_loss_averages(mask_steps, mask_dims):
    model = random_model(mask_padded_steps=mask_steps, mask_padded_dims=mask_dims)
    batch = random_batch(model)
    errors = squared_errors(model, batch)[:, :, : 14 if mask_dims else 32]
    steps = [6, 5, 4] if mask_steps else [6, 6, 6]
    expected = torch.stack([sample[:count].mean() for sample, count in zip(errors, steps, strict=True)])
    torch.testing.assert_close(batch.losses(model), expected)


@pytest.mark.setting("runs.*.model.standardize_images")
def test_standardized_frames_have_no_mean_colour_and_a_deviation_of_one():
    model, seen = random_model(standardize_images=True), []
    model.vision.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    batch = random_batch(model)
    frames = batch.example.observation.images[model.cameras(ALOHA.name)[0]]
    frames[1] *= torch.tensor([0.2, 0.5, 1])[:, None, None]
    frames[2] = 0.7
    centred = frames.numpy() - frames.numpy().mean(axis=(2, 3), keepdims=True)
    batch.losses(model)
    for row in 0, 1:
        torch.testing.assert_close(seen[0][row].numpy(), centred[row] / centred[row].std(), atol=1e-4, rtol=0)
    assert seen[0][2].abs().max() < 1e-3


def test_standardized_frames_are_not_rotated_by_default():
    plain, standardized = (
        RunConfig(datasets="arm", model={"name": "pi05", "standardize_images": each}).augment
        for each in (False, True)
    )
    assert (plain.rotation, standardized.rotation, standardized.contrast) == (5, 0, plain.contrast)


def test_pretrained_weights_refuse_standardized_frames():
    with pytest.raises(ValidationError, match="needs weights: random"):
        Pi05Settings(size="base", standardize_images=True)


@pytest.mark.setting("runs.*.model.sampling_steps")
def test_one_sampling_step_subtracts_the_velocity_at_pure_noise():
    model = random_model(sampling_steps=1, mask_padded_dims=True)
    batch = random_batch(model)
    # The loss at time 1 is zero exactly for the actions that one step from the noise arrives at.
    for actions, is_one_step in [(batch.actions(model), True), (batch.actions(random_model()), False)]:
        losses, _ = model(
            [replace(batch.example, actions=actions, draws=batch.example.draws | {"time": torch.ones(3)})]
        )
        assert (losses[0].max() < 1e-10) == is_one_step
