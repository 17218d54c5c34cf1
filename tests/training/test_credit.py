"""Which frames of attempts are imitated, and how often."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from egopipe import WindowLoader
from egopipe.policy.recorded import guarded_ranges
from egopipe.training.credit import Segment, advantages, assign_credit, worth_scoring
from egopipe.training.datasets import with_episodes_of
from egopipe.training.value import estimate_values
from tests.support.held_out import split_set
from tests.support.models import make_robot
from tests.support.stores import Recorded, random_episodes, write_store

CHUNK = 4


def episode(name, length, outcome=None, person=(), is_attempt=True, **marks):
    """Return an episode at 10 Hz whose action is its frame's number."""
    rows = np.arange(length, dtype=np.float32)[:, None]
    marks["intervention"] = np.isin(np.arange(length), person)
    return Recorded(name, rows, rows, marks=marks, is_attempt=is_attempt, outcome=outcome)


def credited(folder, episodes):
    dataset = split_set(folder, episodes, (), horizon=CHUNK)
    return replace(dataset, credit=assign_credit(dataset.training_episodes, CHUNK))


def draws(dataset, count=20_000):
    (batch,) = dataset.training_loader(dataset.training_ids, batch_size=count, steps=1, threads=1)
    ids = [dataset.store.episodes[number].id for number in batch["episode"]]
    return batch, list(zip(ids, batch["frame"].tolist(), strict=True))


def test_the_summary_counts_the_takeovers_and_their_frames(tmp_path):
    episodes = [
        episode("twice", 30, "succeeded", person=[5, 6, 7, 20, 21]),
        episode("once", 30, "succeeded", person=[12, 13]),
        episode("alone", 30, "failed"),
    ]
    summary = credited(tmp_path, episodes).credit.summary
    assert "1 failed and 2 had a takeover. The takeovers have 7 frames." in summary


def test_the_loader_draws_by_weight_and_the_step_decides_the_batch(tmp_path):
    stores = [write_store(tmp_path / name, random_episodes([5], cameras=())) for name in "ab"]
    weights = np.array([1, 0, 3, 3, 0.5])
    options = {"keep": lambda _: weights, "weights": [1, 4], "steps": 4, "threads": 1}
    batches = list(WindowLoader(stores, 10_000, **options))
    counts = np.bincount(np.concatenate([5 * each["store"] + each["frame"] for each in batches]))
    assert counts / counts.sum() == pytest.approx(np.outer([0.2, 0.8], weights / 7.5).ravel(), abs=0.006)
    assert not counts[[1, 6]].any()
    (last,) = WindowLoader(stores, 10_000, start_step=3, rank=1, world_size=2, **options)
    np.testing.assert_array_equal(last["frame"], batches[3]["frame"][5000:])


@pytest.mark.parametrize(("length", "hop"), [(1, 3), (6, 3), (11, 3), (7, 1)])
def test_an_advantage_is_the_sum_of_the_later_surprises(length, hop):
    values, discount = np.random.default_rng(length).random(length), 0.9
    expected = np.zeros(length)
    for start in range(length):
        for number, frame in enumerate(range(start, length, hop)):
            is_last = frame + hop >= length
            later = discount ** (length - frame) if is_last else discount**hop * values[frame + hop]
            expected[start] += (0.8 * discount**hop) ** number * (later - values[frame])
    assert advantages(Segment(None, range(length), True), values, discount, hop) == pytest.approx(expected)


def test_corrections_count_most_and_no_chunk_holds_what_led_to_a_takeover(tmp_path):
    dataset = credited(
        tmp_path,
        [
            episode("shown", 30, is_attempt=False),
            episode("helped", 80, "succeeded", person=[*range(30, 36), *range(38, 50)]),
            episode("abandoned", 40, "failed", person=range(30, 40)),
            episode("failed", 40, "failed"),
            episode("unknown", 40),
            episode("idles after", 60, "succeeded", success=np.arange(60) >= 39),
        ],
    )
    batch, places = draws(dataset)
    counts = Counter(places)
    assert {name for name, _ in counts} == {"shown", "helped", "idles after"}
    last_moves = sorted(frame for name, frame in counts if name == "idles after")
    assert last_moves == list(range(last_moves[0], 40)) and last_moves[0] > 20
    rates = [
        np.mean([counts[name, n] for n in frames])
        for name, frames in (("shown", range(30)), ("helped", range(30, 36)))
    ]
    assert rates[1] / rates[0] == pytest.approx(3, rel=0.1)

    targets, is_pad = dataset.targets(batch)
    frames = np.rint(dataset.robot.normalizer.unnormalize_actions(targets))[..., 0]
    helped = [name == "helped" for name, _ in places]
    assert not {*range(20, 30), 36, 37} & set(frames[helped].ravel())
    cut, whole = places.index(("helped", 34)), places.index(("helped", 48))
    assert (frames[cut].tolist(), is_pad[cut].tolist()) == ([34, 35, 35, 35], [False, False, True, True])
    assert (frames[whole].tolist(), is_pad[whole].any()) == ([48, 49, 50, 51], False)


def test_no_chunk_imitates_the_clients_holds(tmp_path):
    holds = [36, 37, 193]  # after a hand-back, and among the last moves, which are the best
    awaiting = np.isin(np.arange(200), holds)
    dataset = credited(tmp_path, [episode("0", 200, "succeeded", range(30, 36), awaiting_policy=awaiting)])
    batch, places = draws(dataset, 2000)
    targets, is_pad = dataset.targets(batch)
    frames = np.rint(dataset.robot.normalizer.unnormalize_actions(targets))[..., 0]
    assert not set(holds) & set(frames.ravel()) and {("0", 189), ("0", 194)} <= set(places)
    row = places.index(("0", 35))
    assert (frames[row].tolist(), is_pad[row].tolist()) == ([35, 38, 38, 38], [False, False, True, True])


def test_a_good_chunk_that_runs_into_a_takeover_is_left_out(tmp_path):
    episodes = write_store(tmp_path, [episode("0", 200, "succeeded", person=range(30, 35))]).episodes
    values = np.r_[np.zeros(18), np.linspace(36, 50, 8), np.full(174, 50)]  # so its first moves look best
    weights = assign_credit(episodes, CHUNK, {"0": values}).weights["0"]
    assert weights[20 - CHUNK] > 0 and not weights[21 - CHUNK : 30].any()


@pytest.mark.parametrize(("is_velocity", "first"), [(False, 19), (True, 12)])
def test_the_wait_at_the_start_of_a_takeover_is_not_imitated(tmp_path, is_velocity, first):
    helped = episode("0", 30, person=range(12, 30))
    action = helped.action.copy()
    action[12:20] = action[12]
    state = np.cumsum(action, axis=0) if is_velocity else np.roll(action, 1, axis=0).clip(max=action)
    episodes = write_store(tmp_path, [replace(helped, state=state, action=action)]).episodes
    assert np.flatnonzero(assign_credit(episodes, CHUNK).weights["0"]).tolist() == list(range(first, 30))


def test_failures_are_never_scored(tmp_path):
    attempts = [
        episode("ok", 5, "succeeded"),
        episode("no", 5, "failed"),
        episode("helped", 5, "succeeded", [3]),
    ]
    people = [episode("shown", 5, is_attempt=False), episode("correction", 5, person=range(5))]
    for episodes, scored in ((attempts, {"ok"}), (attempts + people, {"shown", "correction"})):
        assert {each.id for each in worth_scoring(write_store(tmp_path, episodes).episodes)} == scored


def test_a_success_widens_the_ranges_and_no_attempt_widens_the_steps(tmp_path):
    shown, good, bad = (
        episode("shown", 5, is_attempt=False),
        episode("good", 5, "succeeded"),
        episode("bad", 5, "failed"),
    )
    store = write_store(
        tmp_path, [shown, replace(good, action=3 * good.action), replace(bad, action=9 * bad.action)]
    )
    space = make_robot("arm", {"horizon": CHUNK}, 1, 1).space
    recorded = guarded_ranges(store, {"shown", "good", "bad"}, {"shown"}, space)
    assert (recorded["action_range"], recorded["action_step"]) == ([[0, 12]], [1])


def test_the_attempts_of_rounds_widen_the_ranges_too(tmp_path):
    dataset = split_set(tmp_path / "shown", [episode("shown", 5, is_attempt=False)], (), horizon=CHUNK)
    own = guarded_ranges(dataset.store, {"shown"}, {"shown"}, dataset.robot.space)
    dataset = replace(dataset, robot=replace(dataset.robot, recorded=own))
    played = write_store(tmp_path / "round", [episode("good", 9, "succeeded"), episode("bad", 20, "failed")])
    joined = with_episodes_of(dataset, dataset.store.joined_by([played]))
    assert (own["action_range"], joined.robot.recorded["action_range"]) == ([[0, 4]], [[0, 8]])


def test_neither_a_failure_nor_what_led_to_a_takeover_widens_the_ranges(tmp_path):
    helped = replace(episode("helped", 5, "succeeded", [2]), action=np.float32([[-9], [50], [2], [1], [7]]))
    unjudged = replace(episode("unjudged", 3, person=[1]), action=np.float32([[60], [8], [70]]))
    store = write_store(tmp_path, [helped, unjudged, episode("bad", 30, "failed")])
    ids, space = {"helped", "unjudged", "bad"}, make_robot("arm", {"horizon": CHUNK}, 1, 1).space
    recorded = guarded_ranges(store, ids, ids, space)
    assert (recorded["state_range"], recorded["action_range"]) == ([[1, 4]], [[1, 8]])


def walks(count, tells):
    """Return attempts of 12 frames. The state tells the outcome from frame 6 on, or else only the episode."""
    rng, episodes = np.random.default_rng(0), []
    for number in range(count):
        succeeds, state = rng.random() < 0.5, np.tile(rng.normal(size=8), (12, 1)).astype(np.float32)
        if tells:
            state[:] = 0
            state[6:, 0], state[:, 1] = (1 if succeeds else -1), np.linspace(-1, 1, 12)
        outcome = "succeeded" if succeeds else "failed"
        episodes.append(Recorded(str(number), state, state[:, :1], is_attempt=True, outcome=outcome))
    return episodes


def test_the_value_model_finds_the_move_that_decided(tmp_path):
    dataset = split_set(tmp_path, walks(150, tells=True), (), horizon=2)
    values = estimate_values(dataset, torch.device("cpu"))
    for each in dataset.store.episodes:
        assert (values[each.id][6] > values[each.id][5]) == each.succeeded


def test_the_value_model_does_not_recall_how_an_episode_ended(tmp_path):
    dataset = split_set(tmp_path, walks(150, tells=False), (), horizon=2)
    values = estimate_values(dataset, torch.device("cpu"))
    good, bad = (
        [values[e.id].mean() for e in dataset.store.episodes if e.succeeded == ok] for ok in (True, False)
    )
    assert abs(np.mean(good) - np.mean(bad)) < 0.02  # the returns themselves differ by 0.3
