import json

import numpy as np
import pytest

from egopipe.actions.norm_stats import NormStats, Summary, read_norm_stats
from egopipe.actions.normalize import Normalizer, find_degenerate
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from tests.support.statistics import space_of

MODES = ["quantile", "zscore", "minmax"]


def summary_of(values):
    values = values.astype(np.float64)
    q01, q99 = np.quantile(values, [0.01, 0.99], axis=0)
    return Summary(values.mean(0), values.std(0), q01, q99, values.min(0), values.max(0))


def plain(x, summary, mode):
    if mode == "zscore":
        return (x - summary.mean) / (summary.std + 1e-6)
    low, high = (summary.q01, summary.q99) if mode == "quantile" else (summary.min, summary.max)
    return 2 * (x - low) / (high - low + 1e-6) - 1


def troubled_joints(unit=1.0):
    """Three healthy joints, two parked, one that creeps around 100, and two grippers that rarely move."""
    rng = np.random.default_rng(0)
    values = rng.normal(scale=0.3 * unit, size=(20_000, 8))
    values[:, 3] = 0.2
    values[:, 4] = rng.choice([0.3120, 0.3135], len(values))  # one tick of an encoder
    values[:, 5] = 100 + rng.uniform(-1e-4, 1e-4, len(values))
    values[:, 6] = 0
    values[:, 7] = rng.normal(scale=1e-3 * unit, size=len(values))
    values[:3, 6:] = unit
    return values.astype(np.float32)


def openpi_file(width=3, padded_to=3, **changes):
    figures = {"mean": 0.5, "std": 1.0, "q01": -2.0, "q99": 3.0}
    entry = {name: [value] * width + [0.0] * (padded_to - width) for name, value in figures.items()}
    return {"norm_stats": {"state": entry, "actions": entry | changes}}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("per_step", [False, True])
def test_healthy_dimensions_follow_openpis_formulae(mode, per_step):
    rng = np.random.default_rng(0)
    # Millimetres beside a gripper: small, but alive.
    chunks = (rng.normal(1, 1, (500, 4, 5)) * [0.002, 0.002, 0.002, 0.01, 1]).astype(np.float32)
    stats = NormStats(summary_of(chunks[:, 0]), summary_of(chunks if per_step else chunks.reshape(-1, 5)))
    normalizer = Normalizer(stats, mode, space_of(5, 5, horizon=4))
    normalized = normalizer.actions(chunks)
    assert normalized.dtype == np.float32
    np.testing.assert_allclose(normalized, plain(chunks, stats.actions, mode), atol=1e-6)
    np.testing.assert_allclose(
        normalizer.state(chunks[:, 1]), plain(chunks[:, 1], stats.state, mode), atol=1e-6
    )
    np.testing.assert_allclose(normalizer.unnormalize_actions(normalized), chunks, atol=1e-6)


def test_degenerate_dimensions_are_told_apart():
    degenerate = find_degenerate(summary_of(troubled_joints()))
    assert np.flatnonzero(degenerate.still).tolist() == [3, 4, 5]
    assert np.flatnonzero(degenerate.rare).tolist() == [6, 7]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("unit", [1, 57.3], ids=["radians", "degrees"])
def test_nothing_blows_up_even_when_a_parked_arm_moves_later(mode, unit):
    values = troubled_joints(unit)
    stats = NormStats(summary_of(values), summary_of(values))
    normalizer = Normalizer(stats, mode, space_of(8, 8))
    moved = values + np.float32(0.05 * unit)
    assert np.abs(normalizer.state(moved)).max() < 6 < np.abs(plain(moved, stats.state, mode)).max() / 1000
    np.testing.assert_allclose(
        normalizer.unnormalize_actions(normalizer.actions(moved)), moved, atol=1e-5 * unit
    )
    exported = NormStats.from_dict(normalizer.guarded().to_dict())
    np.testing.assert_allclose(plain(moved, exported.actions, mode), normalizer.actions(moved), atol=1e-6)
    assert stats.actions.std[3] == 0


@pytest.mark.parametrize("mode", ["quantile", "zscore"])
def test_an_openpi_file_is_guarded_without_min_and_max(mode):
    values = troubled_joints()
    full = summary_of(values)
    stats = NormStats(None, Summary(full.mean, full.std, full.q01, full.q99))
    assert np.abs(Normalizer(stats, mode, space_of(0, 8)).actions(values + 0.05)).max() < 6


def test_a_robot_that_never_moves_and_has_no_state():
    normalizer = Normalizer(NormStats(None, summary_of(np.ones((5, 2)))), "quantile", space_of(0, 2))
    np.testing.assert_allclose(normalizer.actions(np.array([[[1, 1.5]]])), [[[0, 0.5]]], atol=1e-5)
    assert normalizer.state(np.zeros((4, 0), np.float32)).shape == (4, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_padded_openpi_file_is_cut_to_fit(tmp_path, encoding):
    (tmp_path / "stats.json").write_text(json.dumps(openpi_file(padded_to=32), indent=2), encoding)
    stats, space = read_norm_stats(tmp_path / "stats.json"), space_of(3, 3, delta=0)
    stats.check_made_for(space.settings, space, "stats.json")
    np.testing.assert_allclose(
        Normalizer(stats, "quantile", space).state(np.array([[-2, 0.5, 3]])), [[-1, 0, 1]], atol=1e-5
    )


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (openpi_file(2, 2), "2 dimensions of the state, but the dataset has 3"),
        (openpi_file(2, 32), "2 dimensions"),
        (openpi_file(4, 32), "4 dimensions"),
        ({"norm_stats": {"actions": openpi_file()["norm_stats"]["actions"]}}, "0 dimensions of the state"),
        (openpi_file(mean=[[0] * 3] * 7, std=[[1] * 3] * 7, q01=None, q99=None), "7 steps of the actions"),
    ],
)
def test_a_file_for_another_robot_is_refused(stored, message):
    space = space_of(3, 3)
    with pytest.raises(InputError, match=f"base.json describes {message}"):
        NormStats.from_dict(stored).check_made_for(space.settings, space, "base.json")


def test_a_file_for_other_settings_is_refused():
    record = {"actions": ActionSettings(horizon=10, delta="0-1").model_dump(mode="json")}
    stats = NormStats.from_dict(openpi_file() | {"format_version": 1, "computed_from": record})
    same, other = space_of(3, 3, horizon=10, delta=[1, 0]), space_of(3, 3)
    stats.check_made_for(same.settings, same, "f")
    with pytest.raises(InputError, match=r"horizon is 10 there.*50 here.*actions\.delta is 0-1.*none"):
        stats.check_made_for(other.settings, other, "f")


@pytest.mark.parametrize("mode", ["quantile", "minmax"])
def test_a_mode_needs_its_statistics(mode):
    with pytest.raises(InputError, match=f"which {mode} normalization needs"):
        Normalizer(NormStats.from_dict(openpi_file(q01=None, q99=None)), mode, space_of(3, 3))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([], "no norm_stats.actions"),
        ({"action": {"mean": [0], "std": [1]}}, "no norm_stats.actions"),
        (openpi_file(std=None), "lacks a mean or a std"),
        (openpi_file(std=[1, 1]), "differ in length"),
        (openpi_file(std=[1, -1, 1]), "negative std"),
        (openpi_file(q01=None), "only one of q01 and q99"),
        (openpi_file(q01=[9, 9, 9]), "q01 above its q99"),
        (openpi_file(mean=[0, float("nan"), 0]), "finite numbers"),
        (openpi_file(mean=[0, "a", 0]), "list of numbers"),
        (openpi_file() | {"format_version": 2}, "Upgrade"),
        (openpi_file() | {"format_version": 1, "computed_from": []}, "action settings"),
    ],
)
def test_a_faulty_file_is_explained(tmp_path, stored, message):
    (tmp_path / "faulty.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=message) as caught:
        read_norm_stats(tmp_path / "faulty.json")
    assert "faulty.json" in str(caught.value)
