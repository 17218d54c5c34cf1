"""A suite with experts as a source."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from egopipe import InputError, Setup
from egopipe.cli import main
from egopipe.config.rollout import RolloutSettings
from egopipe.sim import workers
from egopipe.sim.demonstrations import FIRST_SEED, Demonstrations
from tests.support.converting import convert, dag_for

SOURCE = "sim:rail?tasks=left,end&episodes=6"


@pytest.fixture
def results(plugin, tmp_path):
    return tmp_path / "results"


def plain_demonstrations(task, count, **options):
    """Return the states, actions and frames of the expert's first successes, and how often it tried."""
    from egopipe_toy.simulator import Rail, drive

    found = []
    for attempt in range(100):
        rail, rows = Rail(Setup(task, options)), []
        rail.reset(FIRST_SEED + attempt)
        for _ in range(rail.max_steps):
            rows.append((rail.read("place"), drive(rail), rail.read("eye")))
            if rail.step(np.array(rows[-1][1])).success:
                found.append([np.array(column) for column in zip(*rows, strict=True)])
                break
        if len(found) == count:
            return found, attempt + 1
    raise AssertionError


def assert_holds(store, task, expected):
    episodes = [each for each in store.episodes if each.id.startswith(f"{task}/")]
    for episode, (states, actions, frames) in zip(episodes, expected, strict=True):
        np.testing.assert_allclose(episode.state, states, atol=1e-6)
        np.testing.assert_array_equal(episode.action, actions)
        np.testing.assert_array_equal(episode.frames("eye"), frames)


def test_the_store_has_the_experts_first_successes(results):
    store = convert(SOURCE, results=results)
    for task in "left", "end":
        expected, attempts = plain_demonstrations(task, 6)
        assert_holds(store, task, expected)
    assert attempts > 6
    assert {each.tasks[0] for each in store.episodes} == {"drive to the left", "drive to the end"}
    assert store.manifest.generated and store.episodes[0].fps == 10


def test_a_list_of_sources_gives_each_task_its_own_number_of_episodes(results):
    sources = ["sim:rail?tasks=left&episodes=2", "sim:rail?tasks=end&episodes=3"]
    store = convert("", {"source": sources}, results)
    assert sorted(each.tasks[0].split()[-1] for each in store.episodes) == ["end"] * 3 + ["left"] * 2


def test_other_keys_of_the_source_are_the_environments_options(results):
    store = convert("sim:rail?tasks=right&episodes=2&speed=0.08", results=results)
    assert_holds(store, "right", plain_demonstrations("right", 2, speed=0.08)[0])


def test_equal_motions_from_other_seeds_are_no_duplicates(results, capsys):
    store = convert("sim:rail?tasks=left&episodes=12", results=results)
    assert len({each.state.tobytes() for each in store.episodes}) < 12
    assert "duplicate" not in "".join(capsys.readouterr())


@pytest.mark.long
def test_a_run_is_rolled_out_with_the_tasks_and_options_of_its_demonstrations(results, monkeypatch):
    run = {
        "datasets": {"d": 1},
        "model": {"name": "compact", "image_size": 16, "channels": 4, "width": 32, "depth": 1},
        "train": {"steps": 2, "batch_size": 4},
        "rollout": {"env": "rail", "episodes": 2, "execute": 2},
    }
    dataset = {"source": f"{SOURCE}&speed=0.08", "actions": {"horizon": 2}}
    monkeypatch.chdir(results.parent)
    Path("rail.yaml").write_text(json.dumps({"datasets": {"d": dataset}, "runs": {"r": run}}))
    with pytest.raises(SystemExit, match="0"):
        main(["rollout", "--run=r", "--config=rail.yaml", "--threads=1"])
    result = json.loads((results / "r/rollout.json").read_text())
    assert (list(result["tasks"]), result["settings"]["options"]) == (["left", "end"], {"speed": 0.08})


def test_no_rollout_can_have_a_demonstrations_seed():
    with pytest.raises(ValueError, match="seed"):
        RolloutSettings(env="rail", seed=FIRST_SEED - 10**8)


def test_only_missing_and_damaged_attempts_are_run_again(results):
    first = Demonstrations(SOURCE, results / "sources")
    starts = first.generate()
    lost, cut, *_ = map(first.file, starts["end"])
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    kept = {file: file.stat().st_mtime_ns for file in first.folder.rglob("*.npz") if file != cut}

    assert_holds(convert(SOURCE, results=results), "end", plain_demonstrations("end", 6)[0])
    assert {file: file.stat().st_mtime_ns for file in kept} == kept


KILLED_AT_THE_FOURTH_FILE = """
import itertools, os, pathlib, sys
from egopipe.sim.demonstrations import Demonstrations

written = itertools.count(1)
sys.addaudithook(
    lambda event, given: event == "os.rename"
    and str(given[1]).endswith(".npz")
    and next(written) == 4
    and os.kill(os.getpid(), 9)
)
Demonstrations(sys.argv[1], pathlib.Path(sys.argv[2]), threads=1).generate()
"""


def test_a_killed_generation_keeps_its_finished_attempts(results):
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_FOURTH_FILE, SOURCE, results / "sources"])
    kept = {file: file.stat().st_mtime_ns for file in results.rglob("[0-9]*.npz")}
    assert (killed.returncode, len(kept)) == (-signal.SIGKILL, 3)

    assert_holds(convert(SOURCE, results=results), "left", plain_demonstrations("left", 6)[0])
    assert {file: file.stat().st_mtime_ns for file in kept} == kept


def test_one_thread_starts_one_simulator(results, monkeypatch):
    monkeypatch.setattr("egopipe.sim.demonstrations.usable_cores", lambda: 4)
    with patch.object(workers, "Worker", wraps=workers.Worker) as started:
        convert(SOURCE, results=results, threads=1)
    assert started.call_count == 1


def test_the_store_is_stale_when_the_source_or_the_suite_changes(results, monkeypatch):
    from egopipe_toy import simulator

    def is_current(source):
        return dag_for(source, results).step("convert", "d").is_current()

    convert(SOURCE, results=results)
    assert is_current(SOURCE)
    assert not is_current(SOURCE.replace("6", "7"))
    monkeypatch.setattr(simulator, "RAIL", replace(simulator.RAIL, version=2))
    assert not is_current(SOURCE)


def test_frames_of_a_replay_that_goes_another_way_are_refused(results):
    made = Demonstrations(SOURCE, results / "sources")
    file = made.file(made.generate()["left"][1])
    with np.load(file) as arrays:
        other = dict(arrays) | {"observation/place": arrays["observation/place"] + 0.01}
    np.savez(file, **other)
    with pytest.raises(InputError, match="replayed"):
        convert(SOURCE, results=results)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("sim:raill", ["'rail'"]),
        ("sim:pusht", ["no expert"]),
        ("sim:rail?tasks=lefft", ["'left'"]),
        ("sim:rail?episodes=0", ["episodes", "sim:rail?"]),
        ("sim:rail?episodes=1&episodes=2", ["twice"]),
        ("sim:rail?cameras=eyes", ["camera", "'eye'"]),
        ("sim:rail?tasks=end&episodes=5&speed=0", ["end", "seldom"]),
    ],
)
def test_mistakes_are_explained(results, source, words):
    with pytest.raises(InputError) as caught:
        convert(source, results=results)
    assert all(word in str(caught.value) for word in words)
