"""What the client records, as `convert` and `abtest` read it."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from egopipe.stages.compare.abtest.rollouts import read_rollouts
from egopipe_client import ClientError
from tests.support.clients import at, patient, stepped
from tests.support.converting import convert
from tests.support.exported_datasets import export_dataset

PROMPT = '=1+1, "ouvre"\nla boîte'


def trial(server, folder, success=True, ticks=2, see=at, **options):
    with patient(server.url, record=folder, fps=10, max_lag=99, **options) as client:
        actions = stepped(client, range(ticks), see)
        client.end_episode(success)
    return actions


def test_convert_and_abtest_read_a_recording(server, tmp_path):
    server.metadata["state_names"] = ["pan", "lift"]
    folder, frame = tmp_path / "my trials [1]", np.zeros((9, 11, 3), np.uint8)

    def see(tick):
        frame[:] = 20 * tick, 200, 30
        return {
            "state": [tick, 5],
            "images": {"front": frame, "side": 255 - frame},
            "prompt": PROMPT * (tick > 3) or None,
        }

    played = [
        trial(server, folder, success, 9, see, arm=arm)
        for success, arm in [(True, "a"), (None, "a"), (False, "b")]
    ]
    assert read_rollouts(folder / "trials.csv") == {"a": [True], "b": [False]}
    store = convert(folder)
    assert store.manifest.state_names == ("pan", "lift")
    for episode, actions in zip(store.episodes, played, strict=True):
        assert (episode.fps, episode.action.tolist()) == (10, actions)
        assert episode.state.tolist() == [[tick, 5] for tick in range(9)]
        assert [episode.tasks[n] for n in episode.task_index] == ["uncap the pen"] * 4 + [PROMPT] * 5
        colours = np.array([[20 * tick, 200, 30] for tick in range(9)])
        np.testing.assert_allclose(episode.frames("front").mean(axis=(1, 2)), colours, atol=4)
        np.testing.assert_allclose(episode.frames("side").mean(axis=(1, 2)), 255 - colours, atol=4)


def test_an_error_in_the_robots_loop_keeps_the_episode(server, tmp_path):
    with pytest.raises(KeyboardInterrupt), patient(server.url, record=tmp_path / "out", fps=10) as client:
        stepped(client, range(3))
        raise KeyboardInterrupt
    assert list(map(len, convert(tmp_path / "out").episodes)) == [3]
    assert not (tmp_path / "out/trials.csv").exists()


def test_a_change_of_cameras_ends_the_recording_and_keeps_its_start(server, tmp_path):
    with pytest.raises(ClientError, match="ends after 2 ticks"):
        trial(
            server,
            tmp_path / "out",
            ticks=4,
            see=lambda tick: at(tick) | ({"images": {}} if tick == 2 else {}),
        )
    assert list(map(len, convert(tmp_path / "out").episodes)) == [2]
    with pytest.raises(ClientError, match="other cameras"):
        trial(server, tmp_path / "out", see=lambda tick: {"state": [tick, 0]})
    with pytest.raises(ClientError, match="without a slash"):
        trial(
            server,
            tmp_path / "new",
            see=lambda tick: at(tick) | {"images": {"../x": at(0)["images"]["front"]}},
        )


def test_a_folder_without_marks_grows_but_takes_no_takeover(server, tmp_path):
    """It is as release 0.2 left it."""
    folder = tmp_path / "old"
    marks = ["intervention", "awaiting_policy", "next.reward", "next.success", "next.done"]
    trial(server, folder)
    (table,), info = folder.glob("data/*/*.parquet"), json.loads((folder / "meta/info.json").read_text())
    pq.write_table(pq.read_table(table).drop_columns(marks), table)
    info["features"] = {key: each for key, each in info["features"].items() if key not in marks}
    (folder / "meta/info.json").write_text(json.dumps(info))
    trial(server, folder, success=False)
    assert [each.succeeded for each in convert(folder).episodes] == [True, False]
    with patient(server.url, record=folder, fps=10) as client:
        first = client.step(at(0)).tolist()
        assert client.step(at(1), takeover=[7, 8]).tolist() == [7, 8]  # the person keeps control
        client.executed([7, 7])
        with pytest.raises(ClientError, match="new folder"):
            client.end_episode(success=True)
    cut = convert(folder).episodes[2]
    assert (cut.action.tolist(), cut.succeeded) == ([first], False)


def test_an_exported_dataset_is_refused_before_the_robot_moves(server, tmp_path):
    trial(server, tmp_path / "trials")
    export_dataset(tmp_path, tmp_path / "trials")
    with pytest.raises(ClientError, match="new folder"):
        patient(server.url, record=tmp_path / "out", fps=10)


def test_files_of_others_are_left_alone(server, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ClientError, match="did not record"):
        trial(server, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfepisode,arm,success,ticks,held_ticks,note\r\n0,a,0,2,0,slipped",
        b"episode;arm;success;ticks;held_ticks\r\n0;a;0;2;0\r\n",
        b'Monday\n\n"Success","Arm"\n0,a\n',
        "episode\tarm\tsuccess\r\n0\ta\t0\r\n".encode("utf-16"),
    ],
)
def test_trials_go_on_in_a_file_that_a_spreadsheet_saved(server, tmp_path, saved):
    trial(server, tmp_path)
    (tmp_path / "trials.csv").write_bytes(saved)
    trial(server, tmp_path, arm="b")
    assert (tmp_path / "trials.csv").read_bytes().startswith(saved)
    assert read_rollouts(tmp_path / "trials.csv") == {"a": [False], "b": [True]}


def test_an_outcome_that_gets_no_row_is_named(server, tmp_path, caplog):
    server.extra["refusal"] = "The state is too short."
    with patient(server.url, record=tmp_path / "out") as client:
        with pytest.raises(ClientError):
            client.step(at(0))
        client.end_episode(False)
    assert "trials.csv gets no row" in caplog.text
