from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egopipe.actions.poses import Arms
from egopipe.base.errors import InputError
from egopipe.stages.evaluate.report import conclusion
from egopipe.stages.evaluate.scores import absolute_errors, motion, score
from tests.support.held_out import ScriptedPolicy, run_with, split_set
from tests.support.statistics import random_poses
from tests.support.stores import random_episodes

HORIZON = 4


def wandering(lengths, **details):
    """The state follows the action, as on a robot under position control."""
    episodes = random_episodes(lengths, **details)
    for episode in episodes:
        episode.state = episode.action.cumsum(axis=0)
        episode.action = episode.state + np.float32(0.1)
    return episodes


def plain_errors(episodes, predict):
    """Rows of (episode, step, error of each joint), from a loop that never passes an episode's end."""
    return np.array(
        [
            [int(episode.id), step, *abs(predict(episode, frame) - episode.action[frame + step])]
            for episode in episodes
            for frame in range(len(episode))
            for step in range(min(HORIZON, len(episode) - frame))
        ]
    )


def assert_averages(found, rows):
    episode, step, errors = rows[:, 0], rows[:, 1], rows[:, 2:]
    assert found["mean"] == pytest.approx(errors.mean())
    assert found["per_joint"] == pytest.approx(errors.mean(axis=0))
    assert found["per_step"] == pytest.approx([errors[step == each].mean() for each in range(HORIZON)])
    assert found["per_episode"] == pytest.approx(
        [errors[episode == each].mean() for each in np.unique(episode)]
    )


def test_errors_of_policy_and_baselines_match_a_plain_loop(tmp_path):
    episodes = wandering((20, 7, 20, 6))
    dataset = split_set(tmp_path, episodes, {"1", "3"}, horizon=HORIZON, delta="0-1")
    entry = score(ScriptedPolicy(dataset.robot, lambda state, _: 3 * state), dataset, run_with())

    held_out, mean = episodes[1::2], np.concatenate([each.action for each in episodes[::2]]).mean(axis=0)
    assert_averages(entry["errors"]["policy"], plain_errors(held_out, lambda e, t: 3 * e.state[t]))
    assert_averages(entry["errors"]["hold_still"], plain_errors(held_out, lambda e, t: e.state[t]))
    assert_averages(entry["errors"]["mean_action"], plain_errors(held_out, lambda e, t: mean))
    assert (entry["chunks"], entry["episodes"]) == (13, ["1", "3"])
    assert entry["seconds_ahead"] == pytest.approx([0, 0.1, 0.2, 0.3])
    assert "does not beat holding still" in conclusion("arm", entry)


def test_a_policy_that_knows_the_motion_beats_both_and_holding_still_does_not_beat_itself(tmp_path):
    episodes = random_episodes((9, 9))
    for episode in episodes:
        episode.state = episode.action = np.tile(np.arange(9, dtype=np.float32)[:, None], 3)
    dataset = split_set(tmp_path, episodes, {"1"}, horizon=HORIZON)
    knowing = ScriptedPolicy(dataset.robot, lambda state, _: state + np.arange(HORIZON)[:, None])
    entry = score(knowing, dataset, run_with())
    assert entry["errors"]["policy"]["mean"] == 0  # its steps past the end are not the padding's
    assert "beats both baselines" in conclusion("arm", entry)
    still = score(ScriptedPolicy(dataset.robot, lambda state, _: state), dataset, run_with())
    assert (still["beats_hold_still"], still["beats_mean_action"]) == (False, True)


@pytest.mark.parametrize("state", ["in other units", "narrower", "absent"])
def test_holding_still_repeats_the_previous_action_where_the_state_is_another_quantity(tmp_path, state):
    episodes = wandering((30, 8))
    for episode in episodes:
        episode.state = {
            "in other units": episode.state * np.float32([1, 1, 100]),
            "narrower": episode.state[:, :2],
            "absent": None,
        }[state]
    dataset = split_set(tmp_path, episodes, {"1"}, horizon=HORIZON)
    entry = score(ScriptedPolicy(dataset.robot, lambda *_: 0), dataset, run_with())
    followed = 2 if state == "in other units" else 0

    def held(episode, frame):
        return np.array(
            [*(episode.state[frame, :2] if followed else ()), *episode.action[max(0, frame - 1), followed:]]
        )

    assert_averages(entry["errors"]["hold_still"], plain_errors(episodes[1:], held))
    assert entry["holds_previous_action"] == ["action_0", "action_1", "action_2"][followed:]


def test_a_velocity_that_happens_to_be_about_as_large_as_its_position_is_not_held_there(tmp_path):
    episodes, random = wandering((300, 8)), np.random.default_rng(0)
    for episode in episodes:
        episode.action = random.normal(0.6, 0.5, episode.action.shape).astype(np.float32)
        episode.state = 0.6 + 0.1 * (episode.action - 0.6)
    dataset = split_set(tmp_path, episodes, {"1"}, horizon=HORIZON)
    entry = score(ScriptedPolicy(dataset.robot, lambda *_: 0), dataset, run_with())
    assert entry["holds_previous_action"] == ["action_0", "action_1", "action_2"]


def test_a_step_that_no_episode_reaches_is_null(tmp_path):
    dataset = split_set(tmp_path, wandering((9, 2)), {"1"}, horizon=HORIZON)
    entry = score(ScriptedPolicy(dataset.robot, lambda *_: 0), dataset, run_with())
    assert [error is None for error in entry["errors"]["policy"]["per_step"]] == [False, False, True, True]


@pytest.mark.setting("runs.*.evaluate.samples", "runs.*.evaluate.seed")
def test_the_policy_sees_evenly_spread_held_out_frames_with_seeded_noise(tmp_path):
    episodes = random_episodes((9, 8, 8), cameras=("top", "wrist"), tasks=("lift",))
    del episodes[2].images["wrist"]
    dataset = split_set(tmp_path, episodes, {"1", "2"}, horizon=HORIZON)

    def seen(**settings):
        policy = ScriptedPolicy(dataset.robot, lambda *_: 0)
        score(policy, dataset, run_with(**settings))
        return {each["state"].tobytes(): each for each in policy.seen}

    few, every, other = seen(samples=4), seen(), seen(seed=1)
    assert (len(few), len(every)) == (4, 16)
    for episode, frame in [(episode, frame) for episode in episodes[1:] for frame in (2, 6)]:
        key = episode.state[frame].tobytes()
        assert few[key]["prompt"] == "lift"
        np.testing.assert_equal(
            few[key]["images"], {name: each[frame] for name, each in episode.images.items()}
        )
        np.testing.assert_array_equal(few[key]["noise"], every[key]["noise"])
        assert not np.allclose(few[key]["noise"], other[key]["noise"])


def test_pose_errors_are_distances_and_angles_whatever_the_quaternions_sign():
    ours, theirs = random_poses(np.random.default_rng(0), 2, 50, 1)
    rotations = [Rotation.from_quat(each[:, 3:], scalar_first=True) for each in (ours, theirs)]
    expected = np.column_stack([abs(ours - theirs)[:, :3], (rotations[0].inv() * rotations[1]).magnitude()])
    for sign in (1, -1):
        flipped = ours * [1, 1, 1, sign, sign, sign, sign]
        np.testing.assert_allclose(absolute_errors(flipped, theirs, Arms(1)), expected, atol=1e-5)


def walking_hand(length):
    """The hand moves 1 cm along x each frame, and the head is anywhere."""
    episodes = random_episodes((length, length))
    for episode in episodes:
        episode.action = np.tile(np.float32([1, 2, 3, -0.6, 0, 0.8, 0]), (length, 1))
        episode.action[:, 0] += 0.01 * np.arange(length)
        episode.state = np.hstack([random_poses(np.random.default_rng(1), length, 1), episode.action])
    return episodes


def test_egocentric_chunks_are_scored_tick_by_tick_and_skip_lost_tracking(tmp_path):
    episodes = walking_hand(12)
    episodes[1].action[6] = episodes[1].state[6] = 1e9
    dataset = split_set(tmp_path, episodes, {"1"}, convention="egocentric", window=3, horizon=5)
    policy = ScriptedPolicy(dataset.robot, lambda state, _: state[7:] + np.array([0, 0.5, 0, 0, 0, 0, 0]))
    entry = score(policy, dataset, run_with())

    assert entry["chunks"] == 12 - 3
    assert entry["joints"] == ["hand_x", "hand_y", "hand_z", "hand_angle"]
    assert entry["seconds_ahead"] == pytest.approx([0, 0.1, 0.2])
    assert entry["errors"]["hold_still"]["per_step"] == pytest.approx(np.arange(3) * 0.01 / 4, abs=1e-5)
    assert entry["errors"]["policy"]["per_joint"][1:] == pytest.approx([0.5, 0, 0], abs=1e-5)
    assert entry["errors"]["mean_action"]["mean"] > 0.5
    assert motion(policy, dataset, run_with(), "1").chunks.frame.tolist() == [0, 1, 2, 3, 7, 8, 9, 10, 11]


def test_held_out_episodes_without_any_tracking_are_an_input_error(tmp_path):
    episodes = walking_hand(4)
    episodes[1] = replace(episodes[1], state=np.full((4, 14), 1e9, np.float32))
    dataset = split_set(tmp_path, episodes, {"1"}, convention="egocentric", window=3, horizon=5)
    with pytest.raises(InputError, match="Tracking is lost throughout"):
        score(ScriptedPolicy(dataset.robot, lambda *_: 0), dataset, run_with())
