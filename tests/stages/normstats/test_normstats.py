import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from egopipe.actions.norm_stats import read_norm_stats
from egopipe.actions.normalize import find_degenerate
from egopipe.cli import main
from egopipe.data.split import held_out_ids
from egopipe.data.stats import summarize
from tests.support.formats import write_egoverse
from tests.support.statistics import (
    assert_describes,
    assert_pooled,
    plain_chunks,
    random_poses,
    random_tables,
    space_of,
    write_tables,
)

EPISODES = random_tables([30, 1, 45, 21], width=14)
BARE = ("--source", "recordings", "--out", "stats.json", "--horizon", "4")


@pytest.fixture
def normstats(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `recordings`, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    write_tables(tmp_path / "recordings", EPISODES)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(["normstats", "--results", "results", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert stopped.value.code == status, printed
        return printed

    return run


def row_of(name, printed):
    """The cells of the last table row with this name."""
    return [line.split() for line in printed.splitlines() if line.split()[:1] == [name]][-1][1:]


@pytest.mark.setting("datasets.*.actions.horizon")
def test_a_source_gives_a_file_in_openpis_shape(normstats, tmp_path):
    printed = normstats(*BARE, "--delta", "7-12,0-5")
    assert_pooled(read_norm_stats("stats.json"), EPISODES, 4, [*range(6), *range(7, 13)])
    stored = json.loads((tmp_path / "stats.json").read_text())
    assert list(stored["norm_stats"]) == ["state", "actions"]
    for entry in stored["norm_stats"].values():
        assert all(np.shape(entry[name]) == (14,) for name in ("mean", "std", "q01", "q99"))
    record = stored["computed_from"]
    assert (record["source"], record["episodes"], record["frames"]) == ("recordings", 4, 97)
    assert (record["actions"]["delta"], record["device"], record["stats"]["seed"]) == ("0-5,7-12", "cpu", 0)
    assert "jax" in record["packages"] and not (tmp_path / "results/data").exists()
    assert float(row_of("left.waist", printed)[0]) == pytest.approx(
        stored["norm_stats"]["actions"]["mean"][0], abs=1e-4
    )


@pytest.mark.setting("datasets.*.holdout")
def test_a_dataset_covers_its_training_episodes_and_is_computed_once(normstats, tmp_path, monkeypatch):
    options = ("--horizon", 4, "--set", "datasets.d.holdout=0.5")
    normstats("--dataset", "d", "--source", "recordings", *options)
    held_out = held_out_ids([f"episode_{number}" for number in range(4)], 0.5)
    training = [tables for number, tables in enumerate(EPISODES) if f"episode_{number}" not in held_out]
    file = tmp_path / "results/data/d/norm_stats.json"
    assert_pooled(read_norm_stats(file), training, 4)

    first = file.read_bytes()
    shutil.rmtree("results")
    shutil.move("recordings", "moved")
    normstats(
        "--dataset", "d", "--source", "moved", "--threads", 1, "--set", "datasets.d.images.size=8", *options
    )
    assert file.read_bytes() == first

    monkeypatch.delattr(summarize, "summarize")
    assert "left.waist" in normstats("--dataset", "d", "--source", "moved", *options)


@pytest.mark.setting("datasets.*.stats.max_frames", "datasets.*.stats.seed")
def test_max_frames_draws_whole_chunks_by_a_seed(normstats):
    def drawn(frames, seed):
        normstats(*BARE, "--max-frames", frames, "--set", f"datasets.source.stats.seed={seed}")
        return read_norm_stats("stats.json")

    chunks = np.concatenate([plain_chunks(*tables, 4) for tables in EPISODES])
    states = np.concatenate([state for state, _ in EPISODES])
    chosen = np.random.default_rng(5).choice(97, 20, replace=False)
    stats = drawn(20, seed=5)
    assert_describes(stats.state, states[chosen])
    assert_describes(stats.actions, chunks[chosen].reshape(-1, 14))
    assert (drawn(20, seed=6).state.mean != stats.state.mean).all()
    assert_pooled(drawn(1000, seed=0), EPISODES, 4)


def test_fast_states_its_bound(normstats):
    assert "estimates, within" in normstats(*BARE, "--fast")
    assert read_norm_stats("stats.json").actions.quantile_error.shape == (14,)


def test_degenerate_joints_are_flagged_by_name_and_keep_their_statistics(normstats, tmp_path):
    ((state, action),) = random_tables([400], width=14)
    action[:, 7], action[:, 8], action[:, 13] = 0.5, 1 + 1e-5 * action[:, 8], np.arange(400) == 200
    write_tables(tmp_path / "parked", [(state, action)])
    printed = normstats(*BARE, "--source", "parked")
    for flag in "constant: right.waist.", "nearly constant: right.shoulder.", "rarely moves: right.gripper.":
        assert f"actions, {flag}" in printed
    assert "state, " not in printed
    assert_pooled(read_norm_stats("stats.json"), [(state, action)], 4)


def test_a_bad_episode_stops_the_command_or_is_skipped(normstats, tmp_path):
    damaged = [(state, action.copy()) for state, action in EPISODES]
    damaged[0][1][7, 2] = np.nan
    write_tables(tmp_path / "recordings", damaged)
    message = normstats(*BARE, status=2)
    assert "episode_0 has NaN" in message and "frame 7, dimension 2" in message
    assert not (tmp_path / "stats.json").exists()

    skip = ("--set", "datasets.source.on_bad_episode=skip")
    assert "episode_0 is left out" in normstats(*BARE, *skip)
    stats = read_norm_stats("stats.json")
    assert_pooled(stats, EPISODES[1:], 4)
    assert stats.computed_from["episodes_skipped"] == ["episode_0"]
    assert "No episode" in normstats(
        *BARE, *skip, "--source", write_tables(tmp_path / "one", damaged[:1]), status=2
    )


def test_episodes_must_have_the_same_widths(normstats, tmp_path):
    write_tables(tmp_path / "recordings", [*EPISODES, *random_tables([5], width=7)])
    assert "episode_4" in normstats(*BARE, status=2)


def test_a_file_of_the_source_is_never_written_over(normstats, tmp_path):
    recording = tmp_path / "recordings/episode_0.hdf5"
    before = recording.read_bytes()
    (tmp_path / "link").symlink_to("recordings")
    for out in recording, "link/episode_0.hdf5":
        assert "never written over" in normstats(*BARE, "--out", out, status=2)
    assert "is a folder" in normstats(*BARE, "--out", "link", status=2)
    assert recording.read_bytes() == before


def test_compare_shows_the_differences(normstats, tmp_path):
    normstats(*BARE)
    stored = json.loads((tmp_path / "stats.json").read_text())
    entries = stored["norm_stats"]
    padded = {name: entries["actions"][name] + [0] * 18 for name in ("mean", "std", "q01", "q99")}
    padded["q99"][0] += 0.25
    (tmp_path / "[red].json").write_text(json.dumps({"norm_stats": {"actions": padded}}))
    printed = normstats(*BARE, "--compare", "[red].json")
    assert row_of("left.waist", printed)[:4] == ["0", "0", "0", "0.2500"]
    assert "actions: [red].json" in printed and "not compared" in printed

    (tmp_path / "lerobot.json").write_text(
        json.dumps({"action": {"mean": padded["mean"][:14], "std": [0] * 14}})
    )
    shown = row_of("left.waist", normstats(*BARE, "--compare", "lerobot.json"))
    assert float(shown[1]) == pytest.approx(-padded["std"][0], 1e-2)

    assert "delta is none there and 0 here" in normstats(*BARE, "--delta", 0, "--compare", "stats.json")
    assert "absent.json" in normstats(*BARE, "--compare", "absent.json", status=2)


def test_egoverse_leaves_out_and_counts_lost_tracking(normstats, tmp_path):
    state = random_poses(np.random.default_rng(0), 40, 3)
    state[20, 7:14] = 1e9
    keys = ("obs_head_pose", "left.obs_ee_pose", "right.obs_ee_pose")
    write_egoverse(tmp_path / "people/a.zarr", 0, 40, dict(zip(keys, np.hsplit(state, 3), strict=True)))
    options = [
        *BARE,
        "--source",
        "people",
        "--convention",
        "egocentric",
        "--set",
        "datasets.source.stats.per_step=true",
    ]
    printed = normstats(*options, "--set", "datasets.source.actions.window=3")

    usable = np.delete(np.arange(40), [18, 19, 20])
    space = space_of(21, 14, convention="egocentric", window=3, horizon=4)
    stats = read_norm_stats("stats.json")
    assert_describes(
        stats.actions, space.encode_actions(state[usable], plain_chunks(state, state[:, 7:], 3)[usable])
    )
    assert stats.computed_from["frames_with_lost_tracking"] == 3
    assert "37 of 40 frames" in printed and "right_yaw" in printed

    state[:, :7] = 1e9
    write_egoverse(tmp_path / "lost/a.zarr", 0, 40, dict(zip(keys, np.hsplit(state, 3), strict=True)))
    assert "Each of the 40 frames" in normstats(*options, "--source", "lost", status=2)


def test_a_real_recording_needs_no_videos_and_its_own_statistics_are_ignored(normstats, tmp_path, recordings):
    shutil.copytree(
        recordings / "g1_v30",
        "g1",
        ignore=shutil.ignore_patterns("videos", "stats.json"),
        copy_function=shutil.copyfile,
    )
    (tmp_path / "g1/meta").chmod(0o755)
    (tmp_path / "g1/meta/stats.json").write_text(json.dumps({"action": {"mean": [9] * 26, "std": [9] * 26}}))
    normstats("--source", "g1", "--out", "stats.json", "--delta", "0-13")
    rows = pq.read_table(tmp_path / "g1/data").to_pydict()
    state, action = (np.array(rows[name], np.float32) for name in ("observation.state", "action"))
    masks = [np.equal(rows["episode_index"], number) for number in range(12)]
    stats = read_norm_stats("stats.json")
    assert_pooled(stats, [(state[mask], action[mask]) for mask in masks], 50, range(14))
    degenerate = find_degenerate(stats.actions)
    assert not (degenerate.still | degenerate.rare).any()


def test_a_real_parked_arm_is_flagged(normstats, recordings):
    normstats(*BARE, "--source", recordings / "agilex_v21")
    for summary in read_norm_stats("stats.json").summaries.values():
        assert find_degenerate(summary).still.tolist() == [False] * 7 + [True] * 7


@pytest.mark.long
def test_jax_is_imported_only_to_compute_and_torch_never(normstats):
    script = "import atexit, sys, egopipe.cli\n"
    script += (
        "atexit.register(lambda: print(sorted({'jax', 'torch'} & set(sys.modules))))\negopipe.cli.main()"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "normstats",
        "--dataset=d",
        "--source=recordings",
        "--results=results",
    ]
    for imported in "['jax']", "[]":
        assert (
            subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
            == imported
        )


def test_a_row_fits_a_terminal_of_80_columns(normstats, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert len(row_of("right.wrist_rotate", normstats(*BARE))) == 6
