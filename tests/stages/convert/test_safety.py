"""Conversion redoes only what changed, survives being stopped, and repairs what is damaged."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import exclusive
from egopipe.base.hashes import FileDigests, sha256_of
from egopipe.commands.verify import verify
from egopipe.data.sources.opening import open_source
from egopipe.data.store.summary import size_on_disk
from egopipe.data.store.writing import EpisodeWriter
from egopipe.layout import Layout
from egopipe.stages.convert import converter as disk
from egopipe.stages.convert.converter import part_lock
from egopipe.stages.convert.episodes import PlannedEpisode
from egopipe.stages.convert.run import convert_part
from egopipe.stages.convert.survey import survey
from tests.support.coded import assert_exact, coded_frames, write_video
from tests.support.converting import convert, dag_for
from tests.support.files import flip_a_bit
from tests.support.lerobot import edit_table, write_lerobot

ONE_FILE = {"version": "v3.0", "per_data_file": 9, "per_video_file": (9, 9), "gop": 1}


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "source", **ONE_FILE)


@pytest.fixture
def commits(monkeypatch):
    """The ids of the episodes that are written."""
    written, commit = [], EpisodeWriter.commit

    def recording(self, episode_id, *table, **details):
        written.append(episode_id)
        return commit(self, episode_id, *table, **details)

    monkeypatch.setattr(EpisodeWriter, "commit", recording)
    return written


def content(store):
    files = [store.path / "manifest.json", *(store.path / "episodes").rglob("*")]
    return {file.relative_to(store.path): file.is_dir() or sha256_of(file) for file in files}


def test_the_store_is_the_same_on_any_number_of_threads(source, tmp_path):
    first, *others = (content(convert(source, None, tmp_path / str(n), threads=n)) for n in (1, 2, 16))
    assert others == [first, first]


def test_an_episode_added_to_shared_files_is_the_only_one_converted(source, commits):
    convert(source)
    commits.clear()
    store = convert(write_lerobot(source, (5, 7, 6, 4), **ONE_FILE))
    assert commits == ["3"]
    assert_exact(store.episodes[3])


def test_a_change_inside_shared_files_converts_that_episode_alone(source, commits):
    convert(source)
    commits.clear()
    edit_table(source / "data/chunk-000/file-000.parquet", lambda c: c["action"][0].__setitem__(0, 9.0))
    assert convert(source).episodes[0].action[0, 0] == 9
    frames = coded_frames(0, 0, range(5)) + coded_frames(0, 1, range(7)) + coded_frames(0, 9, range(6))
    write_video(next(source.glob("videos/*top/*/*.mp4")), frames, gop=1)
    convert(source)
    assert commits == ["0", "2"]


def test_moving_the_source_or_undoing_a_setting_converts_nothing(source, commits):
    before = content(convert(source))
    convert(source, {"images.size": 32})
    commits.clear()
    moved = source.rename(source.with_name("moved"))
    assert before.items() <= content(convert(moved)).items()
    (moved / "README.md").write_text("A change that touches no episode.")
    convert(moved)
    assert commits == []


KILLED_AT_SECOND_COMMIT = """
import os, signal, sys
from egopipe.cli import main
from egopipe.data.store.writing import EpisodeWriter

commit, calls = EpisodeWriter.commit, []

def dying(*arguments, **details):
    if calls:
        os.kill(os.getpid(), signal.SIGKILL)
    calls.append(1)
    return commit(*arguments, **details)

EpisodeWriter.commit = dying
main(sys.argv[1:])
"""


def test_after_kill_9_it_resumes_and_gives_the_same_store(source, tmp_path, commits):
    arguments = [
        "convert",
        "--dataset=d",
        f"--source={source}",
        f"--results={tmp_path / 'results'}",
        "--threads=1",
    ]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_SECOND_COMMIT, *arguments], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert list((tmp_path / "results/data/d/episodes").glob(".*.partial"))
    assert not (tmp_path / "results/data/d/manifest.json").exists()
    resumed = convert(source)
    assert len(commits) == 2
    assert content(resumed) == content(convert(source, results=tmp_path / "undisturbed"))


def test_after_a_full_disk_it_resumes_and_gives_the_same_store(source, tmp_path, commits, monkeypatch):
    def full_after_one_episode(_):
        if list((tmp_path / "results/data/d/episodes").glob("*.zarr")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(EgopipeError, match="finished episodes are kept"):
        patch.setattr(os, "fsync", full_after_one_episode)
        convert(source, threads=1)
    assert len(list((tmp_path / "results/data/d/episodes").iterdir())) == 1
    resumed = convert(source)
    assert sorted(commits) == ["0", "1", "2"]
    assert content(resumed) == content(convert(source, results=tmp_path / "undisturbed"))


def test_too_little_disk_space_is_refused_before_starting(source, commits, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    with pytest.raises(EgopipeError, match=r"about \d+ kB of disk space.*20 kB free"):
        convert(source)
    assert commits == []


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_the_estimate_is_near_the_size(tmp_path, codec):
    source = write_lerobot(tmp_path / "source", [400], cameras=["top"])
    dag = dag_for(source, tmp_path / "results", {"images.codec": codec})
    config = dag.config.dataset("d")
    sound, _ = survey(open_source(str(source), config, dag.layout), FileDigests(), 1)
    estimate = disk.estimate_bytes([PlannedEpisode(each, config.images) for each in sound])
    assert estimate == pytest.approx(
        size_on_disk(convert(source, {"images.codec": codec}).manifest.episodes), 0.25
    )


def test_converters_at_once_each_get_their_own_store_and_share_the_work(source, tmp_path, commits):
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(lambda size: convert(source, {"images.size": size}), [64, 32, 64]))
    assert [store.episodes[0].frames("top").shape[2] for store in stores] == [64, 32, 64]
    assert len(commits) == 6
    verify(Layout(tmp_path / "results"), "d")


@pytest.mark.setting("datasets.*.conversion_jobs")
def test_parts_at_once_give_the_same_store_as_one_job(tmp_path, commits):
    source = write_lerobot(tmp_path / "source", [3] * 5, **ONE_FILE)
    dag = dag_for(source, tmp_path / "results", {"conversion_jobs": 3})
    convert_part(dag, "d", 1)
    assert sorted(commits) == ["1", "4"]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda part: convert_part(dag, "d", part), range(3)))
    assert not (tmp_path / "results/data/d/manifest.json").exists()
    assert len(commits) == 5
    joined = convert(source)
    assert len(commits) == 5
    assert content(joined) == content(convert(source, results=tmp_path / "one job"))
    with pytest.raises(InputError, match=r"--part.*0 to 2"):
        convert_part(dag, "d", 3)


def test_a_whole_conversion_waits_for_a_running_part(source, tmp_path, commits, monkeypatch):
    with ThreadPoolExecutor(1) as pool, exclusive(part_lock(tmp_path / "results/data/d", 0), print):
        waiting = threading.Event()
        monkeypatch.setattr(console, "notice", lambda text: "Waiting for a part" in text and waiting.set())
        whole = pool.submit(convert, source)
        assert waiting.wait(60)
        assert commits == []
    assert len(whole.result().episodes) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.unlink, "is missing"),
        (lambda path: os.truncate(path, 100), "has 100 bytes where"),
        (flip_a_bit, "fails its checksum"),
    ],
)
def test_a_damaged_shard_is_an_error_that_verify_finds_and_convert_repairs(source, commits, damage, message):
    store = convert(source)
    before, layout, episode = content(store), Layout(source.parent / "results"), store.episodes[1]
    damage(shard := store.path / episode.record.path / episode.record.cameras["top"].shard)
    with pytest.raises(InputError, match="egopipe convert"):
        episode.frames("top")
    with pytest.raises(InputError) as caught:
        verify(layout, "d")
    assert f"Episode 1: {shard} {message}" in str(caught.value)

    commits.clear()
    assert content(convert(source)) == before
    assert commits == ["1"]
    verify(layout, "d")


def test_decay_that_a_remembered_hash_hides_is_repaired_after_verify(source, monkeypatch):
    monkeypatch.setattr("egopipe.base.hashes._SETTLED_AFTER_NS", -(10**12))
    store = convert(source)
    record = store.episodes[0].record
    name = record.cameras["top"].shard
    flip_a_bit(shard := store.path / record.path / name)
    with dag_for(source, source.parent / "results") as dag:
        dag.digests.of_part(shard, "", lambda: record.files[name].sha256)
    with pytest.raises(InputError, match="fails its checksum"):
        verify(dag.layout, "d")
    assert_exact(convert(source).episodes[0])


def test_verify_offers_the_nearest_dataset(source):
    convert(source)
    with pytest.raises(InputError, match="Did you mean 'd'"):
        verify(Layout(source.parent / "results"), "dd")
