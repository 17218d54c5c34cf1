import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.signal import lfilter

from egopipe.config.datasets import DatasetConfig
from egopipe.data.signatures import signature_of
from egopipe.data.split import held_out_ids, place_episodes
from egopipe.data.twins import twin_groups
from tests.support.motions import following, mirrored, wave

IDS = [str(number) for number in range(4000)]


@pytest.mark.parametrize("share", [0.05, 0.3])
def test_the_share_is_met_and_more_recordings_move_none_across(share):
    held_out = held_out_ids(IDS, share)
    assert len(held_out) / len(IDS) == pytest.approx(share, abs=0.015)
    assert held_out_ids(IDS[:200], share) == held_out & set(IDS[:200])


@pytest.mark.parametrize("share", [1e-9, 1 - 1e-9])
def test_neither_side_is_empty_with_two_episodes(share):
    assert len(held_out_ids(["a", "b"], share)) == 1


def test_nothing_is_held_out_of_one_episode_or_at_share_zero():
    assert held_out_ids(["a"], 0.5) == held_out_ids(IDS, 0) == set()


def signatures(episodes):
    return {
        str(number): signature_of(state, action, str(hash((state.tobytes(), action.tobytes()))), [])
        for number, (state, action) in enumerate(episodes)
    }


def split(recorded, tasks=None, **settings):
    return place_episodes(signatures(recorded), tasks or {}, DatasetConfig(source="x", **settings))


TWINS = {
    "copy": lambda state, action: (state, action),
    "cut": lambda state, action: (state[7:-9], action[7:-9]),
    "thinned": lambda state, action: (state[::2], action[::2]),
    "reordered": lambda state, action: (state[:, ::-1], action[:, ::-1]),
    "rounded": lambda state, action: (state.round(4), action.round(4)),
    "half precision": lambda *rows: tuple(each.astype("f2").astype("f4") for each in rows),
    "cut and rounded": lambda *rows: tuple(each[7:-9].round(4) for each in rows),
    "in millimetres": lambda *rows: tuple(each * np.float32(1000) for each in rows),
    "in degrees but for the gripper, and rounded": lambda *rows: tuple(
        np.c_[np.degrees(each[:, :-1]), each[:, -1]].round(4) for each in rows
    ),
    "mirrored": lambda *rows: tuple(map(mirrored, rows)),
    "mirrored and cut": lambda *rows: tuple(mirrored(each)[7:-9] for each in rows),
    "replay": lambda state, action: (state * np.float32(1.003), action),
}


@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize(("frames", "width", "unit"), [(50, 2, 1), (600, 14, 57.3)])
def test_twins_lie_on_one_side(kind, frames, width, unit):
    episodes = [following(np.float32(unit) * wave(seed, frames, width)) for seed in range(30)]
    held_out = split(episodes + [TWINS[kind](*each) for each in episodes], holdout=0.3)
    first = held_out_ids(IDS[:30], 0.3)
    assert held_out == first | {str(int(each) + 30) for each in first}


def guided(seed, frames, width):
    """Return positions as a hand guides them: smooth, with some jitter."""
    random = np.random.default_rng(seed)
    path = gaussian_filter1d(random.normal(size=(frames, width)), 5 + frames / 100, axis=0)
    return np.float32(0.5 + path + 0.003 * random.normal(size=path.shape))


EDITS = {
    "moving average": lambda rows: uniform_filter1d(rows, 5, axis=0, mode="nearest"),
    "a filter that lags": lambda rows: rows[0] + lfilter([0.5], [1, -0.5], rows - rows[0], axis=0),
    "cut, in degrees": lambda rows: np.degrees(rows[11:-17]).round(3),
    "cut, smoothed, in mm": lambda rows: gaussian_filter1d(1000 * rows[len(rows) // 3 :], 1.5, axis=0),
}


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize(("frames", "width"), [(110, 2), (900, 26)])
def test_smoothed_and_rescaled_copies_are_twins_of_their_originals_alone(kind, frames, width):
    paths = [guided(seed, frames + seed, width) for seed in range(15)]
    paths += [np.float32(EDITS[kind](each)) for each in paths]
    assert twin_groups([*signatures(map(following, paths)).values()]) == [*range(15)] * 2


def test_a_smoother_demonstration_of_the_same_task_is_no_twin():
    task = guided(0, 200, 6)
    paths = [task + (guided(seed, 200, 6) - 0.5) / 10 for seed in range(1, 21)]
    paths[10:] = map(EDITS["moving average"], paths[10:])
    assert twin_groups([*signatures(map(following, paths)).values()]) == [*range(20)]


def test_key_presses_and_close_repetitions_are_no_twins():
    random = np.random.default_rng(0)
    presses = [(wave(seed, 60, 2), random.integers(0, 2, (60, 2)).astype("f4")) for seed in range(60)]
    repeated = [following(wave(99, 61, 2) * np.float32(1 + number / 100)) for number in range(20)]
    assert twin_groups([*signatures(presses + repeated).values()]) == [*range(80)]


def test_the_same_speeds_in_another_direction_make_no_twins():
    speeds = np.abs(wave(0, 80, 2))
    actions = [speeds * np.float32(signs) for signs in ([1, 1], [1, -1], [-1, 1], [-1, -1])]
    episodes = [(np.float32([3, 7]) + each.cumsum(axis=0), each) for each in actions]
    assert twin_groups([*signatures(episodes).values()]) == [*range(4)]


def test_a_script_that_plays_one_shape_at_any_size_makes_no_twins():
    sizes = np.random.default_rng(0).uniform(0.05, 1, (40, 4)).astype("f4")
    episodes = [following(size * wave(0, 80, 4)) for size in sizes]
    assert twin_groups([*signatures(episodes).values()]) == [*range(40)]


def test_equal_episodes_are_trained_on_and_are_scored_only_if_their_scenes_differ():
    same = [following(wave(0, 40, 4))] * 200
    assert split(same, holdout=0.9) == split(same, episodes={"holdout": ["3"]}) == set()
    others = [following(wave(seed, 40, 4)) for seed in range(1, 5)]
    tasks = {id: ["close" if int(id) < 200 else "push"] for id in IDS[:204]}
    assert {tasks[id][0] for id in split(same + others, tasks, holdout=0.99)} == {"push"}
    simulated = {id: each._replace(scene=id) for id, each in signatures(same).items()}
    assert place_episodes(simulated, {}, DatasetConfig(source="x")) == held_out_ids(IDS[:200], 0.1)


@pytest.mark.parametrize("share", [0.02, 0.98])
def test_every_task_with_several_episodes_has_some_on_both_sides(share):
    tasks = {id: [f"task {int(id) // 3}"] for id in IDS[:60]}
    held_out = split([following(wave(seed, 30, 2)) for seed in range(60)], tasks, holdout=share)
    for side in held_out, tasks.keys() - held_out:
        assert len({tasks[id][0] for id in side}) == 20


def test_named_episodes_take_their_twins_along_unless_nothing_else_is_left():
    episodes = [following(wave(seed, 30, 2)) for seed in (0, 1, 0, 1, 2)]
    assert split(episodes, episodes={"holdout": ["2"]}) == {"0", "2"}
    assert split(episodes, episodes={"holdout": ["2-4"]}) == {"4"}
