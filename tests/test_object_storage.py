"""Sources, models and destinations in object storage, against real servers on loopback."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from egopipe import load_policy, open_store
from egopipe.base import buckets
from egopipe.base.addresses import bucket_address
from egopipe.base.errors import InputError
from egopipe.data.sources.recordings import find_recordings
from egopipe.layout import Layout
from egopipe.models.downloads import model_path
from tests.support import buckets as servers
from tests.support.bags import write_steady
from tests.support.clips import write_clip
from tests.support.lerobot import write_lerobot
from tests.support.people import Person, write_egodex
from tests.support.projects import LENGTHS, Project, rules_in
from tests.support.rollouts import add_toy_env
from tests.support.stand_ins import StandInProject

pytestmark = pytest.mark.long
BOTH = pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
CONVERT = ("convert", "--dataset=coded")
EXPORT = ("export", "--checkpoint=results/pi05/model.ckpt")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not servers.weed():
        pytest.skip("needs SeaweedFS, which `.ci/run --full` installs")
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def gs(tmp_path_factory):
    pytest.importorskip("gcp_storage_emulator")
    with servers.gs_server(tmp_path_factory.mktemp("gs")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(request, monkeypatch, tmp_path):
    scheme = getattr(request, "param", "s3")
    return servers.Bucket(scheme, request.getfixturevalue(scheme), monkeypatch, tmp_path / "cache")


@pytest.fixture
def remote(tmp_path, bucket):
    """A new project whose dataset is in the bucket."""
    project = Project.create(tmp_path / "remote")
    project.edit("datasets.coded.source", bucket.put(project.source, "coded"))
    return project


def stored(project, dataset="coded"):
    episodes = open_store(project.root / "results/data" / dataset).episodes
    return {
        e.id: (e.state.tobytes(), e.action.tobytes(), e.frames(min(e.cameras), [0]).tobytes())
        for e in episodes
    }


def state_of(project, step="convert coded"):
    return next(line for line in project.say("status").splitlines() if line.startswith(step))


def files_under(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def failing_after(monkeypatch, name, count, error):
    """Make a function of `buckets` fail from a call on. Returns its calls, and a list to empty to mend it."""
    real, calls, broken = getattr(buckets, name), [], [True]

    def failing(*arguments):
        if broken and len(calls) >= count:
            raise error
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(buckets, name, failing)
    return calls, broken


@BOTH
def test_a_source_converts_as_a_local_one_and_its_listing_decides_staleness(remote, bucket):
    remote.say(*CONVERT)
    remote.say("convert", "--dataset=local", f"--source={remote.source}")
    assert stored(remote) == stored(remote, "local")

    bucket.put(remote.source, "coded")
    bucket.write("coded_2/beside", b"another folder")
    assert "up to date" in state_of(remote)

    write_lerobot(shorter := remote.root / "shorter", (5, 6))
    bucket.client.rm_file(f"{bucket.path}/coded/{(gone := 'meta/info.json')}")
    assert "stale" in state_of(remote)
    for name in files_under(remote.source).keys() - files_under(shorter).keys() - {gone}:
        bucket.client.rm_file(f"{bucket.path}/coded/{name}")
    bucket.put(shorter, "coded")
    remote.say(*CONVERT)
    remote.say("convert", "--dataset=local", f"--source={shorter}")
    assert stored(remote) == stored(remote, "local")
    assert len(stored(remote)) == 2


def test_only_chosen_episodes_are_fetched_and_only_once(tmp_path, remote, bucket, monkeypatch):
    write_lerobot(tmp_path / "old", LENGTHS)
    remote.edit("datasets.coded.source", bucket.put(tmp_path / "old", "old"))
    calls, _ = failing_after(monkeypatch, "_read_piece", 1000, None)
    for chosen in ("1", "2"):
        calls.clear()
        remote.say(*CONVERT, f"--set=episodes.include=[1, {chosen}]")
        assert {Path(call[0].key).stem for call in calls if "episode_0" in call[0].key} == {
            f"episode_00000{chosen}"
        }


def test_a_folder_of_recordings_is_merged_as_on_disk(tmp_path, remote, bucket):
    for day, lengths in {"monday": (5, 6), "tuesday 100%": (7,)}.items():
        write_lerobot(tmp_path / "days" / day, lengths)
    remote.edit("datasets.coded.source", address := bucket.put(tmp_path / "days", "days"))
    remote.say(*CONVERT)
    remote.say("convert", "--dataset=local", f"--source={tmp_path / 'days'}")
    assert stored(remote) == stored(remote, "local")
    remote.edit("datasets.coded.source", [f"{address}/monday/", f"{address}/tuesday 100%"])
    remote.say(*CONVERT)
    assert stored(remote) == stored(remote, "local")


def test_a_file_brings_the_files_beside_it(tmp_path, remote, bucket):
    write_egodex(tmp_path / "day/person.hdf5", Person(0))
    write_steady(tmp_path / "day/bag", storage="sqlite3")
    (bag,) = tmp_path.glob("day/bag/*.db3")
    bag.with_name(f"{bag.name}-wal").write_bytes(b"messages")
    address = bucket.put(tmp_path / "day", "day")
    remote.say(*CONVERT, f"--source={address}/person.hdf5")
    remote.say("convert", "--dataset=local", f"--source={tmp_path / 'day/person.hdf5'}")
    assert stored(remote) == stored(remote, "local")
    assert "not closed" in remote.say("convert", "--dataset=bag", f"--source={address}/bag", status=2)


def test_loose_videos_beside_a_dataset_are_found_as_on_disk(tmp_path, bucket):
    write_lerobot(tmp_path / "day/dataset", (5, 6))
    write_clip(tmp_path / "day/clip.mp4", 3)
    (tmp_path / "day/clip.csv").write_text("state\n1\n2\n3\n")
    for source in str(tmp_path / "day"), bucket.put(tmp_path / "day", "day"):
        found = find_recordings(source, Layout(tmp_path / "results"))
        assert [each.name for each in found.recordings] == ["clip", "dataset"]


@BOTH
def test_init_and_inspect_read_an_address(tmp_path, remote, bucket):
    assert "LeRobot" in remote.say("inspect", f"{bucket.address}/coded")
    remote.say("init", tmp_path / "new", f"--source={bucket.address}/coded")
    Project(tmp_path / "new").say(*CONVERT)
    assert len(stored(Project(tmp_path / "new"))) == len(LENGTHS)


def test_snakemake_follows_the_listing(remote, bucket):
    target = "results/data/coded/manifest.json"
    assert rules_in(remote.snakemake(target=target)) == {"fetch_dataset", "convert"}
    assert not rules_in(remote.snakemake("--dry-run", target=target))
    bucket.write("coded/meta/info.json", (remote.source / "meta/info.json").read_bytes() + b"\n")
    assert "convert" in rules_in(remote.snakemake("--dry-run", target=target))


def test_what_is_fetched_converts_without_the_service(remote, bucket, s3):
    remote.say("fetch", "--dataset=coded")
    with servers.socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        bucket.set(AWS_ENDPOINT_URL=f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "last listed" in remote.say(*CONVERT)
        assert "network" in remote.say("inspect", f"{bucket.address}/other", status=1)
    assert len(stored(remote)) == len(LENGTHS)


@BOTH
def test_a_broken_download_resumes(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "_PIECE", 1000)
    bucket.write("model.ckpt", content := random.Random(0).randbytes(100_500))
    calls, broken = failing_after(monkeypatch, "_read_piece", 80, buckets.Unreachable("cut"))
    with pytest.raises(buckets.Unreachable):
        model_path(bucket.address)
    calls.clear(), broken.clear()
    assert model_path(bucket.address).read_bytes() == content
    assert 20 < len(calls) < 70


def test_two_versions_of_an_object_are_never_joined(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "_PIECE", 1000)
    bucket.write("model.ckpt", b"a" * 100_000)
    real = buckets._read_piece

    def replaced_halfway(address, stored, start):
        if start == 50_000:
            bucket.write("model.ckpt", b"b" * 100_000)
        return real(address, stored, start)

    monkeypatch.setattr(buckets, "_read_piece", replaced_halfway)
    with pytest.raises(InputError, match="changed"):
        model_path(bucket.address)
    monkeypatch.setattr(buckets, "_read_piece", real)
    assert model_path(bucket.address).read_bytes() == b"b" * 100_000


def test_no_key_leaves_the_cache(tmp_path, remote, bucket, monkeypatch):
    """Amazon stores such keys, and the test servers do not, so they are added to the listing."""
    strange = [
        "meta/../../../../../../../out.json",
        "meta/..\\..\\out.json",
        "meta//out.json",
        "meta/",
        "data",
    ]
    names = (f"{bucket.path}/coded/{name}" for name in strange)
    added = {name: {"type": "file", "size": 0, "ETag": "0"} for name in names}
    storage = buckets._connect(bucket_address(bucket.address))
    find = storage.find
    monkeypatch.setattr(storage, "find", lambda *place, **options: find(*place, **options) | added)
    listed = buckets.list_folder(bucket_address(f"{bucket.address}/coded"))
    assert {key.partition("/coded/")[2] for key in listed} == files_under(remote.source).keys()
    remote.say(*CONVERT)
    assert not any(tmp_path.rglob("*out.json"))


@pytest.mark.parametrize(
    ("login", "path", "cause"),
    [
        (servers.WRITER, "lab/absent", "does not exist"),
        (servers.WRITER, "absent/coded", "does not exist"),
        ((servers.WRITER[0], "wrong-secret"), "lab/coded", "may not read"),
        (("", ""), "lab/coded", "no usable credentials"),
    ],
)
@pytest.mark.parametrize("command", ["init --source=", "describe "])
def test_a_closed_or_missing_place_is_explained(tmp_path, bucket, login, path, cause, command):
    (empty := tmp_path / "empty").mkdir()
    bucket.log_in(*login)
    said = Project(empty).say(*f"{command}s3://{path}".split(), status=2)
    assert f"s3://{path}" in said
    assert cause in said
    assert not any(empty.iterdir())


@BOTH
def test_an_export_is_uploaded_whole_and_loads_from_there(project, bucket):
    address = f"{bucket.address}/arm"
    project.say(*EXPORT, "--out=local")
    assert f"{address} is ready" in project.say(*EXPORT, f"--out={address}")
    assert bucket.content("arm") == (exported := files_under(project.root / "local"))
    assert f"{address} is ready" in project.say(*EXPORT, f"--out={address}")
    assert address in project.say(*EXPORT, "--format=lerobot-plugin", f"--out={address}", status=2)
    assert bucket.content("arm") == exported
    assert not any(project.root.glob(".egopipe*"))

    episode = open_store(project.root / "results/data/coded").episodes[0]
    seen = {
        "state": episode.state[0],
        "images": {each: episode.frames(each, [0])[0] for each in episode.cameras},
    }
    places = (project.root / "results/pi05/model.ckpt", address, f"{address}/model.ckpt")
    own, *others = (load_policy(each, seed=0).infer(seen | {"prompt": episode.tasks[0]}) for each in places)
    for other in others:
        np.testing.assert_array_equal(other["actions"], own["actions"])


def test_a_dataset_goes_from_one_address_to_another_and_converts_as_its_source(remote, bucket):
    address, export = f"{bucket.address}/curated", ("export", "--dataset=coded", "--format=lerobot")
    remote.say(*export, "--out=local")
    for _ in range(2):
        assert f"{address} is ready" in remote.say(*export, f"--out={address}")
        assert bucket.content("curated") == files_under(remote.root / "local")
    remote.say(*CONVERT)
    remote.say("convert", "--dataset=again", f"--source={address}")
    assert stored(remote, "again") == stored(remote)


def test_a_broken_upload_is_not_an_export_and_resumes(project, bucket, monkeypatch):
    calls, broken = failing_after(monkeypatch, "create", 2, buckets.Unreachable("cut"))
    assert "ready" not in project.say(*EXPORT, f"--out={bucket.address}/arm", status=1)
    (sent,) = bucket.content("arm")
    assert sent != "egopipe_export.json"
    calls.clear(), broken.clear()
    project.say(*EXPORT, f"--out={bucket.address}/arm")
    project.say(*EXPORT, "--out=local")
    assert bucket.content("arm") == files_under(project.root / "local")
    assert {call[1].name for call in calls} == bucket.content("arm").keys() - {sent}


def test_a_result_outlives_credentials_that_expire_during_the_work(project, bucket, monkeypatch):
    failing_after(monkeypatch, "create", 1, InputError("You may not write there."))
    said = project.say(*EXPORT, f"--out={bucket.address}/arm", status=2)
    (kept,) = project.root.glob(".egopipe-upload-*/**/model.ckpt")
    assert str(kept.parent) in said


def test_a_comparison_uploads_no_recordings_and_no_history(project, bucket):
    files = ["results/pi05/model.ckpt"] * 2
    project.say("compare", *files, f"--source={project.source}", f"--out={bucket.address}/history")
    assert bucket.content("history").keys() == {"compare.json", "compare.html"}


def test_an_object_that_arrives_meanwhile_is_kept_and_the_upload_undone(project, bucket, monkeypatch):
    real = buckets.create

    def overtaken(address, file):
        if file.name == "egopipe_export.json":
            bucket.write("arm/egopipe_export.json", b"theirs")
        real(address, file)

    monkeypatch.setattr(buckets, "create", overtaken)
    assert "never writes over" in project.say(*EXPORT, f"--out={bucket.address}/arm", status=2)
    assert bucket.content("arm") == {"egopipe_export.json": b"theirs"}


def test_a_bad_destination_is_refused_before_any_work(remote, bucket):
    bucket.write("taken/notes.txt", b"mine")
    before = bucket.client.find(bucket.path)
    for place, cause in {"taken": "other things", "taken/notes.txt": "exists"}.items():
        assert cause in remote.say("export", "--run=pi05", f"--out={bucket.address}/{place}", status=2)
    among = ("--dataset=coded", "--format=lerobot", f"--out={bucket.address}/coded/curated")
    assert "lies in the source" in remote.say("export", *among, status=2)
    bucket.log_in(*servers.READER)
    said = remote.say("export", "--run=pi05", f"--out={bucket.address}/new", status=2)
    assert f"may not write {bucket.address}/new" in said
    assert bucket.client.find(bucket.path) == before
    assert not any(remote.root.glob("results")) and not any(remote.root.glob(".egopipe*"))


def test_a_run_starts_from_an_address_and_nothing_keeps_the_credentials(small, bucket):
    small.say("export", "--run=small", f"--out={bucket.address}/base")
    small.edit("datasets.coded.source", bucket.put(small.source, "coded"))
    small.edit("runs.small.init_from", f"{bucket.address}/base")
    said = small.say("train", "small")
    assert "Starting from" in said
    assert "up to date" in state_of(small, "train small")

    checkpoint = f"--checkpoint={bucket.address}/base"
    said += small.say(
        "evaluate", checkpoint, "--dataset=coded", "--samples=4", f"--out={bucket.address}/scores"
    )
    assert bucket.content("scores").keys() == {"eval.json", "eval.html"}
    said += small.say(
        "normstats", f"--source={bucket.address}/coded", "--horizon=4", f"--out={bucket.address}/s.json"
    )
    assert json.loads(bucket.client.cat_file(f"{bucket.path}/s.json"))["norm_stats"]
    written = [said.encode(), *files_under(small.root.parent).values(), *bucket.content("scores").values()]
    assert not any(word.encode() in content for word in servers.WRITER for content in written)

    small.say("export", "--run=small", "--out=shared")
    assert not any(bucket.path.encode() in content for content in files_under(small.root / "shared").values())

    bucket.write("base/model.ckpt", (small.root / "results/small/model.ckpt").read_bytes())
    assert "init_from changed" in state_of(small, "train small")


def test_a_rollout_and_its_recording_are_uploaded(tmp_path, bucket):
    with pytest.MonkeyPatch.context() as patch:
        project = Project(StandInProject(tmp_path / "project", patch).root)
    add_toy_env(project.root)
    project.edit("datasets.d.fps", 10)
    project.edit("runs.base.train", {"steps": 2, "batch_size": 2, "eval_samples": 2})
    project.say("export", "--run=base", f"--out={bucket.address}/base")
    wiring = ("--env=toy_env:Swirl-v0", "--set=state=[x, y]", "--set=cameras.top=pixels/front", "--execute=1")
    places = (
        f"--checkpoint={bucket.address}/base",
        f"--out={bucket.address}/r",
        f"--record={bucket.address}/e",
    )
    assert ".egopipe-upload" not in project.say("rollout", *wiring, *places, "--episodes=2", "--threads=1")
    assert bucket.content("r").keys() == {"rollout.json", "rollout.html"}
    project.say("convert", "--dataset=again", f"--source={bucket.address}/e")
    played = json.loads(bucket.content("r")["rollout.json"])["episodes"]
    episodes = open_store(project.root / "results/data/again").episodes
    assert [len(each) for each in episodes] == [each["steps"] for each in played]
