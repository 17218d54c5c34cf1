import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.stats import ks_2samp
from torch.testing import assert_close
from torchvision.transforms import v2

from benchmarks.augment import operators
from egopipe.base.errors import InputError
from egopipe.config.augment import AugmentSettings
from egopipe.models.hpt.settings import AUGMENT as HPT_AUGMENT
from egopipe.models.pi05.settings import AUGMENT as PI05_AUGMENT
from egopipe.training.augment import Augmenter
from egopipe.training.augment.colour import change_
from egopipe.training.augment.draws import Draws

EVERYTHING = {**PI05_AUGMENT, "hue": 0.1, "crop_scale": (0.4, 1), "crop_ratio": (0.7, 1.4), "shift": 2}
both_paths = pytest.mark.parametrize("batched", [True, False])


def sample_frames(count, size=(12, 16)):
    return torch.rand(count, 3, *size, generator=torch.Generator().manual_seed(0))


def copies(count):
    return sample_frames(1).repeat(count, 1, 1, 1)


def augment(frames, seed=0, camera="front", present=None, rows=None, total=None, **settings):
    if present is None:
        present = torch.ones(len(frames), dtype=torch.bool, device=frames.device)
    augmenter = Augmenter(AugmentSettings(**settings))
    return augmenter({camera: frames}, {camera: present}, seed, rows, total)[camera]


def draws(total, seed=0, **settings):
    return Draws(AugmentSettings(**settings), seed, "front", slice(None), total)


@pytest.mark.setting(
    "runs.*.augment.brightness",
    "runs.*.augment.contrast",
    "runs.*.augment.saturation",
    "runs.*.augment.hue",
    "runs.*.augment.crop_scale",
    "runs.*.augment.rotation",
    "runs.*.augment.shift",
    "runs.*.augment.batched",
)
@pytest.mark.parametrize(
    ("key", "value", "wider"),
    [
        ("brightness", 0.2, 0.4),
        ("contrast", 0.2, 0.4),
        ("saturation", 1.5, 3.0),
        ("hue", 0.05, 0.1),
        ("crop_scale", (0.7, 1), (0.2, 1)),
        ("rotation", 3, 6),
        ("shift", 2, 4),
    ],
)
def test_each_step_is_distributed_as_torchvision_draws_it(key, value, wider):
    frames = copies(300)

    def change(**settings):
        return (augment(frames, **settings) - frames).abs().mean(dim=(1, 2, 3)).round(decimals=4)

    plain = change(**{key: value}, batched=False)
    assert ks_2samp(change(**{key: value}), plain).pvalue > 0.01
    assert ks_2samp(change(**{key: wider}), plain).pvalue < 1e-6


@pytest.mark.setting("runs.*.augment.crop_ratio")
@pytest.mark.parametrize(("scale", "ratio"), [((0.3, 1), (0.5, 2)), ((1, 1), (2, 3)), ((1, 1), (0.4, 0.5))])
def test_boxes_are_distributed_as_torchvision_draws_them(scale, ratio):
    torch.manual_seed(0)
    crop = v2.RandomResizedCrop((30, 60), scale, (ratio[0] * 2, ratio[1] * 2))
    plain = [crop.make_params([torch.empty(3, 30, 60)]) for _ in range(400)]
    boxes = draws(400, crop_scale=scale, crop_ratio=ratio).boxes(30, 60)
    for column, name in zip(boxes.T, ["top", "left", "height", "width"], strict=True):
        assert ks_2samp(column, [box[name] for box in plain]).pvalue > 0.005


def test_the_crop_of_pi05_is_that_of_openpi():
    boxes = draws(200, **PI05_AUGMENT).boxes(224, 224)
    assert set(boxes[:, 2:].flat) == {212}
    assert set(boxes[:, :2].flat) == set(range(13))


def test_factors_are_float32_and_independent_and_their_order_changes_by_batch():
    factors = np.stack(list(draws(2000, **HPT_AUGMENT).jitter_factors().values()))
    assert factors.dtype == np.float32
    assert np.abs(np.corrcoef(factors) - np.eye(4)).max() < 0.08
    assert len({tuple(draws(1, seed, **HPT_AUGMENT).jitter_factors()) for seed in range(200)}) == 24


@pytest.mark.setting("runs.*.augment.jitter_share")
@both_paths
def test_a_share_of_the_images_is_jittered_and_no_other_draw_moves(batched):
    frames, settings = sample_frames(60), {**EVERYTHING, "batched": batched, "extra": ["GaussianNoise"]}
    never, some, always = (augment(frames, **settings, jitter_share=share) for share in (0, 0.3, 1))
    jittered = (some == always).flatten(1).all(dim=1)
    assert jittered.tolist() == draws(60, jitter_share=0.3).jittered().tolist()
    assert 0 < jittered.sum() < 60
    assert_close(some[~jittered], never[~jittered])
    assert_close(
        augment(frames, **HPT_AUGMENT, rotation=5, jitter_share=0, batched=batched),
        augment(frames, rotation=5, batched=batched),
    )
    part = augment(
        frames[20:30], rows=slice(20, 30), total=60, **EVERYTHING, batched=batched, jitter_share=0.3
    )
    assert_close(part, augment(frames, **EVERYTHING, batched=batched, jitter_share=0.3)[20:30])


def test_the_jittered_share_is_as_asked_whatever_the_factors():
    drawn = draws(20_000, brightness=0.3, jitter_share=0.3)
    assert drawn.jittered().mean() == pytest.approx(0.3, abs=0.01)
    factors = drawn.jitter_factors()["brightness"][drawn.jittered()]
    assert ks_2samp(factors, np.linspace(0.7, 1.3, 5000)).pvalue > 0.01


@both_paths
def test_samples_differ_and_a_history_shares_its_draws(batched):
    history = augment(copies(6)[:, None].repeat(1, 3, 1, 1, 1), **EVERYTHING, batched=batched)
    assert len(history[:, 0].unique(dim=0)) == 6
    for step in range(3):
        assert_close(history[:, step], augment(copies(6), **EVERYTHING, batched=batched))


@both_paths
def test_the_seed_alone_decides_and_nothing_else_is_touched(batched):
    frames = sample_frames(4)
    settings = {**EVERYTHING, "batched": batched, "extra": ["GaussianNoise"]}
    first = augment(frames, seed=2**63 + 1, **settings)
    before = torch.manual_seed(99).get_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(augment(frames, seed=2**63 + 1, **settings), first)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(augment(frames, seed=1, **settings), first)


@both_paths
@pytest.mark.parametrize("settings", [{}, HPT_AUGMENT, EVERYTHING])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_input_is_left_alone_in_either_layout(batched, settings, layout):
    frames = sample_frames(3).contiguous(memory_format=layout)
    result = augment(frames, present=torch.tensor([True, True, False]), **settings, batched=batched)
    assert torch.equal(frames, sample_frames(3))
    assert_close(result[:2], augment(sample_frames(3), **settings, batched=batched)[:2])


@both_paths
def test_parts_of_a_batch_get_the_draws_of_the_whole(batched):
    frames = sample_frames(7)
    whole = augment(frames, **EVERYTHING, batched=batched)
    for rows in (slice(0, 3), slice(3, 7), slice(1, 7, 2)):
        assert_close(augment(frames[rows], rows=rows, total=7, **EVERYTHING, batched=batched), whole[rows])
    with pytest.raises(ValueError, match="batch of 7"):
        augment(frames, rows=slice(0, 1), total=7)


@both_paths
def test_absent_frames_stay_black_and_move_no_other_draw(batched):
    settings = {**EVERYTHING, "batched": batched, "extra": [{"name": "RandomInvert", "args": {"p": 1}}]}
    everyone, present = torch.ones(4, dtype=torch.bool), torch.tensor([True, False, True, False])
    augmenter = Augmenter(AugmentSettings(**settings))
    full = augmenter(
        {"side": sample_frames(4), "front": sample_frames(4)}, {"side": everyone, "front": everyone}, 0
    )
    partial = augment(sample_frames(4) * present.view(4, 1, 1, 1), present=present, **settings)
    assert not partial[~present].any()
    assert torch.equal(partial[present], full["front"][present])
    assert not torch.equal(full["side"], full["front"])


@pytest.mark.setting("runs.*.augment.colour_only")
@both_paths
def test_wrist_cameras_are_not_moved(batched):
    frames, settings = (
        sample_frames(2),
        {"rotation": 20, "crop_scale": (0.5, 0.5), "shift": 3, "batched": batched},
    )
    assert torch.equal(augment(frames, camera="left_wrist", **settings), frames)
    assert not torch.equal(augment(frames, camera="left_wrist", colour_only=[], **settings), frames)
    assert torch.equal(augment(frames, camera="hand", colour_only="hand", **settings), frames)


@pytest.mark.setting("runs.*.augment.enabled")
def test_the_switch_turns_everything_off():
    assert torch.equal(
        augment(sample_frames(2), **EVERYTHING, extra=["GaussianNoise"], enabled=False), sample_frames(2)
    )


@pytest.mark.setting("runs.*.augment.extra", "runs.*.augment.extra.*.name", "runs.*.augment.extra.*.args")
def test_an_extra_transform_runs_last_and_with_a_notice(capsys):
    blur = {"name": "GaussianBlur", "args": {"kernel_size": 3, "sigma": [1, 1]}}
    expected = v2.functional.gaussian_blur(augment(sample_frames(3), **EVERYTHING), [3, 3], [1.0, 1.0])
    assert capsys.readouterr().err == ""
    assert_close(augment(sample_frames(3), **EVERYTHING, extra=[blur]), expected)
    assert "per image, which is slower: GaussianBlur" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("GausianBlur", {}, "Did you mean 'GaussianBlur'"),
        ("functional", {}, "is not in torchvision"),
        ("GaussianBlur", {"kernel": 3}, "does not take the args"),
        ("Lambda", {"lambd": "print"}, "fails on float frames"),
        ("CenterCrop", {"size": 4}, "does not keep"),
        ("Normalize", {"mean": [0.5], "std": [0.5]}, "twice"),
    ],
)
def test_a_bad_extra_transform_is_explained(name, args, message):
    with pytest.raises(InputError, match=f"augment.extra: '{name}'.*{message}"):
        augment(sample_frames(1), extra=[{"name": name, "args": args}])


@pytest.mark.parametrize("settings", [{"hue": 0.6}, {"crop_scale": (1, 0.5)}, {"crop_scale": (0.5, 2)}])
def test_impossible_ranges_are_refused(settings):
    with pytest.raises(ValidationError):
        AugmentSettings(**settings)


def test_jitter_dispatches_few_operators_at_any_batch_size():
    def count(frames, **settings):
        return operators(lambda: augment(frames, **HPT_AUGMENT, **settings))

    assert count(sample_frames(256)) == count(sample_frames(64)) <= 150
    assert count(sample_frames(64), batched=False) > 5000


def test_no_pixel_is_read_on_the_host():
    assert augment(sample_frames(4).to("meta"), **EVERYTHING).shape == (4, 3, 12, 16)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_frames_without_a_sync():
    frames = sample_frames(8).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = augment(frames, **EVERYTHING)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(result.cpu(), augment(sample_frames(8), **EVERYTHING), atol=1e-4, rtol=0)


@pytest.mark.long
def test_compiled_jitter_gives_the_same_colours():
    frames = torch.rand(4, 1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    factors = {
        name: np.linspace(0.6, 1.4, 4, dtype=np.float32) for name in ("brightness", "contrast", "saturation")
    }
    factors["hue"] = np.linspace(-0.1, 0.1, 4, dtype=np.float32)
    found, expected = frames.clone(), frames.clone()
    for name, values in factors.items():
        change_(found, name, torch.from_numpy(values), compiled=True)
        change_(expected, name, torch.from_numpy(values))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
