"""Bags whose messages come late, on another clock, or from two nodes."""

import numpy as np
import pytest

from egopipe.config.findings import kind_and_text
from tests.support.bags import START, WRIST, frame, recording
from tests.support.numbered import fault_of, read

NAMES = ["a", "b", "c"]


def motion(milliseconds, scale=1.0):
    return scale * (np.array([0.6, -1.2, 1.5]) + 0.4 * np.sin(np.add.outer(milliseconds / 1000, [0, 1, 2])))


def table_of(path, **settings):
    return read(path, **settings).episodes[0].table()


def stops(table):
    return {kind_and_text(text)[0] for text in table.warnings} - {None}


@pytest.mark.parametrize(
    ("storage", "rate", "hold"), [("mcap", 100, 160), ("ros1", 50, 300), ("sqlite3", 250, 60)]
)
def test_clumps_keep_every_message_and_the_duration(tmp_path, storage, rate, hold):
    gates = np.cumsum(np.random.default_rng(0).uniform(hold / 5, hold, 2000))
    with recording(tmp_path / ("run.bag" if storage == "ros1" else "run"), storage) as bag:
        for number in range(600):
            sent = 1000 * number / rate
            gate = gates[np.searchsorted(gates, sent)]
            bag.array("/arm/positions", gate + (sent - gate) / 50, [number])
    table = table_of(tmp_path, state=["/arm/positions"], action=[])
    assert (table.fps, table.state[:, 0].tolist(), stops(table)) == (rate, [*range(600)], set())


def test_irregular_messages_last_as_long_as_they_did(tmp_path):
    times = np.cumsum(np.random.default_rng(0).exponential(20, 500))
    with recording(tmp_path / "run") as bag:
        for time in times:
            bag.array("/arm/positions", time, [time / 1000])
    table = table_of(tmp_path, state=["/arm/positions"], action=[])
    assert table.length / table.fps == pytest.approx(np.ptp(times) / 1000, rel=0.03)
    np.testing.assert_allclose(table.state[:, 0], np.arange(table.length) / table.fps, atol=0.25)


def test_a_command_that_pauses_is_not_taken_for_clumps(tmp_path):
    with recording(tmp_path / "run") as bag:
        for number in range(100):
            bag.joints("/joint_states", 100 * number, NAMES, motion(100 * number))
        for time in (start + 10 * step for start in range(0, 10_000, 2000) for step in range(20)):
            bag.array("/cmd", time, [time])
    table = table_of(tmp_path)
    assert table.action[:, 0].tolist() == [n // 20 * 2000 + min(n % 20 * 100, 190) for n in range(100)]


@pytest.mark.parametrize("command", ["unstamped", "wall clock"])
@pytest.mark.parametrize("speed", [0.2, 0.68, 3.0])
def test_a_simulators_clock_sets_the_rate_and_the_pairing(tmp_path, speed, command):
    zero = 100_000 - START / 10**6  # the simulator has run for 100 s
    with recording(tmp_path / "run") as bag:
        for number in range(60):
            stamp, wall = zero + 50 * number, 50 * number / speed
            bag.raw(WRIST, stamp + 20, frame(0, 0, number), late=wall + 20 / speed - stamp - 20)
            bag.joints("/joint_states", stamp, ["a"], [number], late=wall - stamp)
            bag.joints(
                "/joint_commands", wall + 5 / speed, ["a"], [number + 1], stamped=command != "unstamped"
            )
    table = table_of(tmp_path)
    assert (table.fps, table.state[:, 0].tolist()) == (20, [*range(60)])
    assert table.action[:, 0].tolist() == [*range(1, 61)]


def test_one_camera_that_miscounts_its_frames_does_not_set_the_rate(tmp_path):
    with recording(tmp_path / "run") as bag:
        for number in range(60):
            bag.raw(WRIST, 50 * number - 60_000, frame(0, 0, number), late=60_005 + 50 * number)
            bag.joints("/joint_states", 100 * number, ["a"], [number])
    assert table_of(tmp_path).fps == 10


@pytest.mark.parametrize(
    ("scale", "names", "period", "parked"),
    [
        (1, NAMES[::-1], 100, [0, 0, 0]),
        (57.3, NAMES, 7, [0, 0, 0]),
        (1, NAMES, 500, [0.1, 1, -2]),
        (1, ["b"], 100, [0]),
    ],
)
def test_a_second_publisher_that_never_moves_is_left_out(tmp_path, scale, names, period, parked):
    with recording(tmp_path / "run") as bag:
        for time in range(0, 3000, 20):
            if len(names) == 1:
                bag.joints("/joint_states", time, names, motion(time, scale)[:1])
            else:
                bag.joints("/joint_states", time, NAMES, motion(time, scale))
        for time in np.arange(3.5, 3000, period):
            bag.joints("/joint_states", time, names, parked)
    table = table_of(tmp_path)
    assert table.fps == 50
    np.testing.assert_allclose(table.state, motion(np.arange(0, 3000, 20), scale)[:, : len(names)], rtol=1e-6)


def test_two_publishers_that_both_move_are_refused(tmp_path):
    with recording(tmp_path / "run") as bag:
        for time in range(0, 2000, 20):
            bag.joints("/joint_states", time, NAMES, motion(time))
            bag.joints("/joint_states", time + 9, NAMES, motion(time + 2000))
    assert "two publishers" in fault_of(read(tmp_path).episodes[0])


@pytest.mark.parametrize("kind", ["flicker", "noise", "rest", "switch"])
def test_one_publisher_keeps_all_its_messages(tmp_path, kind):
    random, times = np.random.default_rng(0), np.arange(0, 8000, 20)
    values = {
        "flicker": 90 + 0.088 * random.integers(0, 2, (400, 3)),
        "noise": random.normal(size=(400, 3)),
        "rest": motion(times.clip(3000, 5000)),
        "switch": np.repeat(times[:, None] // 200 % 2, 3, axis=1),
    }[kind]
    with recording(tmp_path / "run") as bag:
        for time, row in zip(times, values, strict=True):
            bag.joints("/joint_states", time, NAMES, row)
    np.testing.assert_array_equal(table_of(tmp_path).state, values.astype(np.float32))


@pytest.mark.parametrize(("lost", "kinds"), [(range(20, 21), set()), (range(20, 30), {"uneven_rows"})])
def test_a_long_gap_stops_training_and_one_lost_frame_does_not(tmp_path, lost, kinds):
    with recording(tmp_path / "run") as bag:
        for number in set(range(50)) - set(lost):
            bag.raw(WRIST, 100 * number, frame(0, 0, number))
    assert stops(table_of(tmp_path)) == kinds
