import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from egopipe.base import hub as hub_requests
from egopipe.base.errors import EgopipeError, InputError
from egopipe.commands.describe import _pinned
from egopipe.config.datasets import DatasetConfig
from egopipe.data.sources import hub as hub_source
from tests.support import formats
from tests.support.bags import write_steady
from tests.support.converting import convert
from tests.support.files import truncate
from tests.support.lerobot import edit_info, write_lerobot
from tests.support.numbered import assert_exact, assert_frames, numbered_frames, read
from tests.support.projects import Project
from tests.support.rlds import write_numbered
from tests.support.stand_in_hub import serving

ADDRESS = "hf://datasets/lab/demo"


def point_at(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serving() as server:
        point_at(monkeypatch, server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield server


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote/README.md").write_text("not needed")
    return tmp_path / "remote"


@pytest.fixture
def fetch(tmp_path):
    return lambda address=ADDRESS, **settings: read(address, tmp_path / "results", **settings)


@pytest.fixture
def commit(hub, remote):
    """Of three ALOHA episodes."""
    for episode in range(3):
        formats.write_aloha(remote / f"episode_{episode}.hdf5", episode, 2)
    return hub.publish(remote)


def test_a_name_stays_at_its_commit_and_needs_no_network_again(hub, remote, commit, fetch):
    assert fetch().revision == commit
    formats.write_aloha(remote / "episode_3.hdf5", 3, 2)
    newer = hub.publish(remote)
    hub.requests.clear()
    assert_exact(fetch(), [2] * 3, 14)
    assert hub.requests == []
    assert fetch(f"{ADDRESS}@{newer}").revision == newer
    assert_exact(fetch(f"{ADDRESS}@{newer}"), [2] * 4, 14)


def test_only_a_simulators_recordings_are_fetched_by_their_bare_name(hub, commit, tmp_path, monkeypatch):
    project = Project(tmp_path)
    assert "does not exist" in project.say("inspect", "lab/demo", status=2)
    assert hub.requests == []
    monkeypatch.setattr("egopipe.config.datasets._PUBLIC_RECORDINGS", {"lab/demo"})
    assert commit[:7] in project.say("inspect", "lab/demo")
    project.say("init", "--source", f"lab/demo@{commit}")
    assert f"{ADDRESS}@{commit}" in project.config.read_text()
    assert commit[:7] in project.say("inspect", "lab/demo", folder="config")


def test_a_folder_comes_before_the_public_recordings_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "lerobot/metaworld_mt50"
    assert DatasetConfig(source=[name, f"{name}0"]).source == (f"hf://datasets/{name}", f"{name}0")
    (tmp_path / name).mkdir(parents=True)
    assert DatasetConfig(source=name).source == name


def test_a_revision_may_hold_slashes(hub, remote, commit, fetch):
    proposed = hub.publish(remote, "refs/pr/1")
    assert fetch(f"{ADDRESS}@refs/pr/1").revision == proposed != commit


def test_only_chosen_episodes_are_fetched_and_more_can_follow(hub, commit, fetch):
    assert [episode.id for episode in fetch(episodes={"exclude": "episode_1"}).episodes] == [
        "episode_0",
        "episode_2",
    ]
    assert hub.downloaded() == ["episode_0.hdf5", "episode_2.hdf5"]
    assert_exact(fetch(), [2] * 3, 14)
    assert hub.downloaded() == ["episode_1.hdf5"]
    with pytest.raises(InputError, match="no episode 'episode_7'"):
        fetch(episodes={"include": "episode_7"})


@pytest.mark.parametrize(
    ("version", "table", "video"),
    [
        (
            "v2.1",
            "data/chunk-000/episode_000002.parquet",
            "chunk-000/observation.images.top/episode_000002.mp4",
        ),
        ("v3.0", "data/chunk-000/file-001.parquet", "observation.images.top/chunk-000/file-000.mp4"),
    ],
)
def test_lerobot_by_episode_and_camera(hub, remote, fetch, version, table, video):
    write_lerobot(remote, (2, 2, 3), version)
    hub.publish(remote)
    choice = {"episodes": {"include": "2"}, "cameras": "top"}
    assert fetch(**choice, tables_only=True).episodes[0].table().length == 3
    assert [name for name in hub.downloaded() if not name.startswith("meta/")] == [table]
    assert_frames(fetch(**choice).episodes[0], 2, range(3))
    assert hub.downloaded() == [f"videos/{video}"]


def test_lerobot_with_a_wrong_chunk_size_and_a_depth_camera(hub, remote, fetch):
    write_lerobot(remote, (2, 2), cameras=("top", "depth"))
    edit_info(remote, chunks_size=1)
    hub.publish(remote)
    assert_frames(fetch().episodes[1], 1, range(2))
    assert not any("depth" in name for name in hub.downloaded())


def test_a_conversion_records_the_commit(commit, tmp_path):
    assert convert(ADDRESS, results=tmp_path / "results").manifest.about["revision"] == commit


def test_egoverse(hub, remote, fetch):
    for episode, name in enumerate("ab"):
        formats.write_egoverse(remote / f"{name}.zarr", episode, 2, block=2)
    hub.publish(remote)
    assert fetch(episodes={"exclude": "a"}, tables_only=True).episodes[0].table().length == 2
    assert all(name.startswith("b.zarr/") for name in hub.downloaded())
    assert_frames(fetch(episodes={"exclude": "a"}).episodes[0], 1, range(2))
    assert hub.downloaded() == ["b.zarr/images.front_1/c/0"]


def test_a_real_robots_buffer(hub, remote, fetch):
    hub.publish(formats.write_real_robot(remote, [7, 2]))
    choice = {"episodes": {"include": "1"}, "cameras": "camera_0"}
    assert fetch(**choice, tables_only=True).episodes[0].table().length == 2
    names = hub.downloaded()
    assert "replay_buffer.zarr/data/action/1.0" in names and "replay_buffer.zarr/data/action/0.0" not in names
    assert_frames(fetch(**choice).episodes[0], 1, [0, 3])
    assert hub.downloaded() == ["videos/1/0.mp4"]


def test_a_zipped_buffer(hub, remote, fetch, tmp_path):
    formats.zipped(formats.write_replay(tmp_path / "push.zarr", [2]), remote / "push.zarr.zip")
    hub.publish(remote)
    assert_exact(fetch(), [2], 7)


def test_one_of_several_robomimic_files(hub, remote, fetch):
    for name in ("can", "lift"):
        formats.write_robomimic(remote / f"{name}.hdf5", [2, 3])
    hub.publish(remote)
    assert_exact(fetch(episodes={"include": "lift/demo_0"}), [2], 9)
    assert hub.downloaded() == ["lift.hdf5"]


def test_videos_among_more_files_than_the_summary_lists(hub, remote, fetch):
    formats.write_video(remote / "pour/a b.mp4", numbered_frames(0, 0, 2))
    formats.write_csv(remote / "pour/a b.csv", 0, 2)
    commit = hub.publish(remote)
    hub.commits[commit] = {f"notes/{number}.txt": b"." for number in range(1000)} | hub.commits[commit]
    assert_exact(fetch(), [2], 3)
    assert hub.downloaded() == ["pour/a b.csv", "pour/a b.mp4"]


def test_a_failed_download_resumes_where_it_stopped(hub, commit, fetch):
    hub.refused.add("episode_2.hdf5")
    with pytest.raises(InputError, match=r"hf://datasets/lab/demo.*403.*hf auth login"):
        fetch()
    hub.refused.clear()
    assert hub.downloaded() == ["episode_0.hdf5", "episode_1.hdf5"]
    assert_exact(fetch(), [2] * 3, 14)
    assert hub.downloaded() == ["episode_2.hdf5"]


def test_a_dropped_connection_resumes_within_the_file(hub, commit, fetch, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.cut_once.add("episode_1.hdf5")
    assert_exact(fetch(), [2] * 3, 14)
    first, second = (offset for name, offset in hub.served if name == "episode_1.hdf5")
    assert first == 0 < second


def test_a_damaged_copy_is_fetched_again(hub, commit, fetch):
    truncate(fetch().episodes[0].file)
    assert_exact(fetch(), [2] * 3, 14)


def test_a_name_cannot_leave_the_folder(hub, commit, fetch, tmp_path):
    hub.commits[commit][f"{tmp_path}/escaped.hdf5"] = b"."
    with pytest.raises(InputError, match="outside its folder"):
        fetch()
    assert not (tmp_path / "escaped.hdf5").exists()


def test_a_full_disk_is_foreseen(hub, commit, fetch, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InputError, match=r"GB more in .* Make room"):
        fetch()
    assert hub.downloaded() == []


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://lab/demo", "Write hf://datasets/owner/name"),
        ("hf://datasets/../demo", "not the address"),
        ("hf://datasets/lab/other", "private or gated"),
        (f"{ADDRESS}@v9", "no such branch"),
    ],
)
def test_wrong_addresses(commit, fetch, address, message):
    with pytest.raises(InputError, match=message):
        fetch(address)


@pytest.mark.parametrize("commit_is_known", [False, True])
@pytest.mark.parametrize("listens", [False, True])
def test_a_refusing_or_silent_network_fails_at_once(commit, fetch, monkeypatch, listens, commit_is_known):
    if commit_is_known:
        fetch(episodes={"include": "episode_0"})
    monkeypatch.setattr(hub_source, "_SECONDS_TO_ANSWER", 0.1)
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        if listens:
            dead_end.listen()
        point_at(monkeypatch, f"http://127.0.0.1:{dead_end.getsockname()[1]}")
        with pytest.raises(EgopipeError, match=r"Cannot download .* Check the network"):
            fetch()


def test_a_sliced_column_is_fetched(hub, remote, fetch):
    formats.write_replay(remote / "push.zarr", [2, 3])
    hub.publish(remote)
    state = fetch(state=["state[1:3]"]).episodes[1].table().state
    assert state.tolist() == formats.states(1, 3, 7)[:, 1:3].tolist()


def test_a_hub_dataset_merges_with_a_folder_and_only_its_chosen_episodes_are_fetched(commit, tmp_path):
    formats.write_aloha(tmp_path / "mine/episode_0.hdf5", 7, 2)
    settings = {"source": [ADDRESS, str(tmp_path / "mine")], "episodes.exclude": ["demo/episode_1-2"]}
    store = convert(tmp_path / "mine", settings)
    assert [episode.id for episode in store.episodes] == ["demo/episode_0", "mine/episode_0"]
    assert store.manifest.about["revision"] == f"demo@{commit}"
    assert [file.name for file in tmp_path.glob("results/sources/**/*.hdf5")] == ["episode_0.hdf5"]


@pytest.mark.parametrize("ending", ["/v1.5/lift/low.hdf5", "/v1.5/lift/@a/b", "@a/b/v1.5/lift/low.hdf5"])
def test_a_path_inside_the_dataset_is_all_that_is_fetched_and_can_be_pinned(hub, remote, fetch, ending):
    formats.write_robomimic(remote / "v1.5/lift/low.hdf5", [2, 3])
    formats.write_robomimic(remote / "v1.5/lift2/low.hdf5", [4])
    hub.publish(remote)
    hub.publish(remote, "a/b")
    source = fetch(ADDRESS + ending)
    assert_exact(source, [2, 3], 9)
    assert hub.downloaded() == ["v1.5/lift/low.hdf5"]
    hub.requests.clear()
    assert fetch(ADDRESS + ending).revision == source.revision and not hub.requests
    pinned = _pinned(ADDRESS + ending, source.revision)
    assert source.revision[:40] in pinned
    assert_exact(fetch(pinned), [2, 3], 9)


def test_a_path_takes_along_what_lies_beside_it(hub, remote, fetch):
    formats.write_video(remote / "pour/é.mp4", numbered_frames(0, 0, 2))
    formats.write_csv(remote / "pour/é.csv", 0, 2)
    formats.write_real_robot(remote / "real", [7, 2])
    formats.write_maniskill(remote / "sim/trajectory.h5")
    hub.publish(remote)
    assert_exact(fetch(f"{ADDRESS}/pour/é.mp4"), [2], 3)
    assert_frames(fetch(f"{ADDRESS}/real/replay_buffer.zarr", cameras="camera_0").episodes[1], 1, [0, 3])
    (chosen,) = fetch(f"{ADDRESS}/sim/trajectory.h5", episodes={"include": "traj_1"}).episodes
    assert chosen.table().fps == 25
    with pytest.raises(InputError, match=r"no 'reel'.*'real'"):
        fetch(f"{ADDRESS}/reel")


def test_only_the_chosen_shards_and_bags_are_fetched(hub, remote, fetch):
    write_numbered(remote / "rlds/1.0.0")
    for number in range(2):
        write_steady(remote / f"bags/{number}.bag", number, storage="ros1")
    hub.publish(remote)
    assert_exact(fetch(f"{ADDRESS}/rlds", episodes={"include": "train/0"}), [3], 7)
    assert_frames(fetch(f"{ADDRESS}/bags", episodes={"include": "1"}).episodes[0], 1, range(4))
    assert [name for name in hub.downloaded() if not name.endswith(".json")] == [
        "bags/1.bag",
        "rlds/1.0.0/lab-train.tfrecord-00000-of-00002",
    ]


def test_a_busy_hub_is_asked_again_when_it_says(hub, commit, fetch, monkeypatch):
    monkeypatch.setattr(hub_requests, "sleep", (waits := []).append)
    hub.busy = [(429, {"Retry-After": 7}), (503, {}), (429, {"RateLimit": '"api";r=0;t=55'})]
    assert_exact(fetch(), [2] * 3, 14)
    assert waits == [7, 2, 55]


@pytest.mark.parametrize(("headers", "requests"), [({}, 7), ({"Retry-After": 86400}, 1)])
def test_retries_end(hub, commit, fetch, monkeypatch, headers, requests):
    monkeypatch.setattr(hub_requests, "sleep", lambda _: None)
    hub.busy = [(429, headers)] * 20
    with pytest.raises(EgopipeError, match=r"still busy \(HTTP 429\)\. Log in"):
        fetch()
    assert len(hub.requests) == requests


def test_a_slow_hub_gets_a_second_and_longer_chance(hub, commit, fetch, monkeypatch):
    monkeypatch.setattr(hub_source, "_SECONDS_TO_ANSWER", 0.25)
    hub.delay = 0.3
    assert fetch(episodes={"include": "episode_0"}).revision == commit


def test_an_interruption_starts_no_further_downloads(hub, remote, fetch, monkeypatch):
    for number in range(40):
        formats.write_aloha(remote / f"episode_{number}.hdf5", number, 2)
    hub.publish(remote)
    asked = []

    def download(api, repository, name, **options):
        asked.append(name)
        if name == "episode_0.hdf5":
            raise KeyboardInterrupt
        time.sleep(0.2)

    monkeypatch.setattr(hub_source.HfApi, "hf_hub_download", download)
    with pytest.raises(KeyboardInterrupt):
        fetch()
    assert 0 < len(asked) < 40
