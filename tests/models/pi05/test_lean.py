"""The work that a step leaves out. test_pi05_parity.py shows that leaving it out changes no result."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.pi05_step import base_flops_per_sample
from egopipe.models.pi05.packing import LENGTH_BUCKET
from egopipe.models.pi05.sizes import SIZES
from tests.support.pi05 import ALOHA, TASKS, gradients, random_batch, random_model, relative_error

MIXED = {"cam_high": [1, 0, 1], "cam_right_wrist": [1, 0, 0]}


def test_base_with_one_camera_takes_about_a_third_of_the_reference_flops():
    # Meta tensors have no values, so this also shows that a step reads none back from the device.
    least_possible = 4.81e12
    assert 0.99 * least_possible < base_flops_per_sample(cameras=1) <= 5.3e12


def test_the_vision_tower_runs_once_and_on_present_frames_only():
    model = random_model()
    batch = random_batch(model, present=MIXED)
    expected = batch.losses(model)
    for camera, images in batch.example.observation.images.items():
        images[~batch.present[camera]] = torch.nan
    frames_seen = []
    model.vision.register_forward_pre_hook(lambda module, inputs: frames_seen.append(len(inputs[0])))
    assert torch.equal(batch.losses(model), expected)
    assert frames_seen == [3]


def test_the_prefix_is_padded_to_the_next_bucket_only():
    context = random_batch(random_model(), present=MIXED).example.observation.context
    assert context["ids"].shape[1] % LENGTH_BUCKET == 0
    assert 0 <= context["ids"].shape[1] - context["lengths"].max() < LENGTH_BUCKET


def test_a_sample_is_not_affected_by_the_padding_that_its_neighbours_cause():
    model = random_model()
    beside_short = random_batch(model, tasks=("wait", "go"))
    beside_long = random_batch(model, tasks=("wait", "go " * 50))
    assert relative_error(beside_long.actions(model)[0], beside_short.actions(model)[0]) < 1e-5


def test_a_step_leaves_its_images_as_they_were():
    embodiment = replace(ALOHA, cameras=("top",))
    model = random_model([embodiment])
    batch = random_batch(model, embodiment)
    before = batch.example.observation.images["top"].clone()
    batch.losses(model)
    assert torch.equal(batch.example.observation.images["top"], before)


def test_fused_attention_is_used_and_equals_the_plain_softmax():
    model = random_model()
    batch = random_batch(model, present=MIXED)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = gradients(model, batch)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(fused, gradients(model, batch))


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_head_sizes_suit_the_fused_kernels(size):
    for head_size in (size.vision.width / size.vision.heads, size.prefix.head_size, size.expert.head_size):
        assert head_size % 8 == 0
        assert head_size <= 256


@pytest.mark.long
@pytest.mark.parametrize(("mode", "recompute"), [("full", False), ("lora", True)])
def test_blocks_compile_whole_and_further_lengths_reuse_their_graphs(mode, recompute):
    plain, model = (random_model(mode=mode, activation_checkpointing=recompute) for _ in range(2))
    graphs = []

    def counting_backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for block in model.repeated_blocks():
        block.compile(backend=counting_backend, fullgraph=True)
    counts = []
    for words in (1, 10, 20, 30):
        batch = random_batch(model, tasks=(*TASKS, "go " * (15 + words)))
        torch.testing.assert_close(gradients(model, batch), gradients(plain, batch))
        counts.append(len(graphs))
    assert counts == [3, 5, 5, 5]


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    model = random_model(size="small")
    expected = gradients(model, random_batch(model, present=MIXED))
    model = random_model(size="small").cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = gradients(model, random_batch(model, present=MIXED, device="cuda"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5, check_device=False)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_base_runs_on_fused_kernels_and_never_waits_for_the_device():
    with torch.device("cuda"):
        model = random_model(size="base", weights="random", mode="lora", activation_checkpointing=True)
    batch = random_batch(model, present=MIXED, device="cuda")
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel(fused):
            with torch.autocast("cuda", torch.bfloat16):
                loss = batch.losses(model).mean()
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
