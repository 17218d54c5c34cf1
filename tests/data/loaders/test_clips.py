import shutil
import threading
from collections import Counter

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional

from benchmarks.feeding import converted
from egopipe import ClipLoader, InputError
from egopipe.data.loaders import clip_videos
from egopipe.data.loaders.clip_crops import Cropper
from egopipe.data.sources.io.video_file import Decoder
from egopipe.images import video_frame_to_rgb
from tests.support.clips import write_clip
from tests.support.stores import Recorded, write_store

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ONE_LEVEL = 1 / 255 / min(STD)
VIDEOS = {
    "jump/b_frames.mp4": {"length": 40, "options": {"x264-params": "b-adapt=0"}},
    "jump/open_gop.mkv": {"length": 30, "options": {"x264-params": "open-gop=1:b-adapt=0"}},
    "run/hevc.mov": {
        "length": 28,
        "codec": "libx265",
        "size": (64, 96),
        "options": {"x265-params": "log-level=none"},
    },
    "run/upright.avi": {"length": 20, "codec": "mpeg4", "size": (48, 32)},
    "走/vp9.webm": {"length": 16, "codec": "libvpx-vp9", "size": (24, 40)},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for seed, (name, details) in enumerate(VIDEOS.items()):
        write_clip(folder / name, seed=seed, **details)
    (folder / "manifest.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def played(root):
    """Every frame of every video, decoded from the start."""
    frames = {}
    for name in VIDEOS:
        with av.open(str(root / name)) as container:
            pixels = [video_frame_to_rgb(f, f.height, f.width) for f in container.decode(video=0)]
        frames[name.partition(".")[0]] = np.stack(pixels)
    return frames


@pytest.fixture(scope="module")
def store(played, tmp_path_factory):
    episodes = [
        Recorded(name, None, None, {"video": f}, label=name.split("/")[0]) for name, f in played.items()
    ]
    return write_store(tmp_path_factory.mktemp("store"), episodes)


def plain_clip(frames, crop, flip, size):
    clip = functional.resized_crop(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255, *crop.tolist(), size)
    return functional.normalize(clip.flip(-1) if flip else clip, MEAN, STD)


def choices(batches):
    keys = ("start", "crop", "flip", "label")
    return [
        c for batch in batches for c in zip(batch["video"], *(batch[k].tolist() for k in keys), strict=True)
    ]


@settings(max_examples=12)
@given(seed=st.integers(0, 999), clip_len=st.integers(1, 5), step=st.integers(1, 3), stored=st.booleans())
def test_clips_equal_torchvision_on_frames_decoded_from_the_start(
    root, store, played, seed, clip_len, step, stored
):
    loader = ClipLoader(
        store if stored else root, 10, clip_len, (20, 28), seed, 3, frame_step=step, decode_size=96, steps=2
    )
    for batch in loader:
        assert batch["clips"].is_contiguous()
        for clip, (video, start) in enumerate(zip(batch["video"], batch["start"], strict=True)):
            frames = played[video][start::step][:clip_len]
            expected = plain_clip(frames, batch["crop"][clip], batch["flip"][clip], (20, 28))
            torch.testing.assert_close(batch["clips"][clip], expected, rtol=0, atol=1.1 * ONE_LEVEL)
            assert loader.classes[batch["label"][clip]] == video.split("/")[0]


@pytest.mark.parametrize("kept_open", [0, 16])
def test_every_clip_is_found_by_seeking_and_equals_the_stores(root, store, monkeypatch, kept_open):
    monkeypatch.setattr(clip_videos, "IDLE_DECODERS", kept_open)
    slow, frames = set(), Decoder.frames

    def noting(decoder, wanted, first, last, seek):
        if not seek:
            slow.add(decoder.video.path.name)
        return frames(decoder, wanted, first, last, seek)

    monkeypatch.setattr(Decoder, "frames", noting)
    every_clip = sum(video["length"] - 2 for video in VIDEOS.values())
    (filmed,), (stored,) = (ClipLoader(source, every_clip, 3, 48, steps=1) for source in (root, store.path))
    assert len(set(zip(filmed["video"], filmed["start"].tolist(), strict=True))) == every_clip
    assert choices([filmed]) == choices([stored])
    assert torch.equal(filmed["clips"], stored["clips"])
    assert slow <= {"upright.avi"}


@pytest.mark.long
def test_real_videos_give_the_clips_of_their_converted_store(recordings, tmp_path, monkeypatch):
    """Among them are rotated videos, a varying frame rate, two streams and a late start."""
    monkeypatch.setattr(clip_videos, "IDLE_DECODERS", 1)
    store = converted(recordings / "clips", tmp_path, "clips", "codec=raw")
    filmed, stored = (
        ClipLoader(source, 8, 3, frame_step=2, steps=8) for source in (recordings / "clips", store)
    )
    assert (filmed.classes, filmed.short_videos) == (stored.classes, stored.short_videos)
    for found, expected in zip(filmed, stored, strict=True):
        assert choices([found]) == choices([expected])
        assert torch.equal(found["clips"], expected["clips"])


@settings(max_examples=30)
@given(
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    draws=st.lists(
        st.lists(st.floats(0, 1, exclude_max=True), min_size=5, max_size=5), min_size=1, max_size=3
    ),
)
def test_the_batched_crop_equals_torchvision(size, draws):
    cropper = Cropper(size, True, (0.05, 1), (0.5, 2), MEAN, STD)
    frames = np.random.default_rng(0).integers(0, 256, (len(draws), 2, 30, 50, 3), np.uint8)
    crops, flips = map(torch.tensor, zip(*(cropper.choose(27, 50, each) for each in draws), strict=True))
    assert (crops[:, :2] + crops[:, 2:] <= torch.tensor([27, 50])).all()
    expected = torch.stack([plain_clip(*each, size) for each in zip(frames, crops, flips, strict=True)])
    with torch.autocast("cpu"):
        clips = cropper.apply_batched(torch.from_numpy(frames), crops, flips)
    torch.testing.assert_close(clips, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_device_path_equals_the_hosts(store, monkeypatch, device):
    expected = list(ClipLoader(store, 6, 4, 24, steps=3))
    if device == "simulated":
        monkeypatch.setattr(ClipLoader, "_host_job", ClipLoader._device_job)
    found = list(ClipLoader(store, 6, 4, 24, steps=3, device=device.replace("simulated", "cpu")))
    assert choices(found) == choices(expected)
    for batch, plain in zip(found, expected, strict=True):
        assert batch.keys() == plain.keys()
        torch.testing.assert_close(batch["clips"].cpu(), plain["clips"], rtol=0, atol=1.1 * ONE_LEVEL)


def test_sampling_is_by_frames_and_fixed_by_seed_and_epoch(store, played):
    loader = ClipLoader(store, 6, 4, 8, threads=1)
    epochs = [choices(loader) for _ in range(4)]
    assert len(epochs[0]) == sum(len(frames) // 4 for frames in played.values())
    clips = {name: len(frames) - 3 for name, frames in played.items()}
    stream = [choice for epoch in epochs for choice in epoch]
    assert Counter(video for video, *_ in stream[: sum(clips.values())]) == clips
    assert 0.3 < np.mean([flip for *_, flip, _ in stream]) < 0.7

    ranks = [ClipLoader(store, 6, 4, 8, threads=4, rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.set_epoch(2)
    assert choices(batch for step in zip(*ranks, strict=True) for batch in step) == epochs[2]
    assert choices(ClipLoader(store, 6, 4, 8, seed=1)) != epochs[0]


def test_without_augmentation_the_centre_is_taken(store):
    crops = {
        (video, *crop, flip) for video, _, crop, flip, _ in choices(ClipLoader(store, 8, 2, 8, augment=False))
    }
    assert {crop[1:] for crop in crops if crop[0] == "jump/b_frames"} == {(0, 8, 32, 32, False)}
    assert {crop[1:] for crop in crops if crop[0] == "run/upright"} == {(8, 0, 32, 32, False)}


def test_short_videos_are_reported_and_keep_their_class(root, capsys):
    loader = ClipLoader(root, 4, 9, 8, frame_step=2)
    assert loader.short_videos == ["走/vp9"]
    message = capsys.readouterr().err
    assert "1 of 5 videos" in message and "17 frames: 走/vp9 (16)" in message
    assert loader.classes == ["jump", "run", "走"]


def test_given_classes_keep_their_numbers(store):
    labels = {
        (video[:3], label)
        for video, *_, label in choices(ClipLoader(store, classes=["run", "x", "走", "jump"]))
    }
    assert labels - {("走/v", 2)} == {("run", 0), ("jum", 3)}


def test_decoders_are_bounded_and_leaving_closes_them(root, monkeypatch):
    class Counted(clip_videos.ClipDecoder):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            open_now.add(self)
            counts.append(len(open_now))

        def close(self):
            open_now.remove(self)
            super().close()

    open_now, counts = set(), []
    monkeypatch.setattr(clip_videos, "ClipDecoder", Counted)
    monkeypatch.setattr(clip_videos, "IDLE_DECODERS", 2)
    for step, _ in enumerate(ClipLoader(root, 8, 2, 8, threads=1, steps=99)):
        if step == 4:
            break
    assert max(counts) == 3
    assert len(counts) < 40
    assert not open_now
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("egopipe-loader")]


def test_a_damaged_frame_is_named(root, tmp_path):
    (tmp_path / "jump").mkdir()
    path = shutil.copyfile(root / "jump/b_frames.mp4", tmp_path / "jump/a.mp4")
    with av.open(str(path)) as container:
        position = next(p.pos for p in container.demux(video=0) if p.is_keyframe and p.pts > 0)
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * 16)
    with pytest.raises(InputError, match=r"a\.mp4: cannot decode frame \d+"):
        list(ClipLoader(tmp_path, 40, 1, 8))


def test_folders_that_are_not_labelled_videos_are_refused(tmp_path, played):
    with pytest.raises(InputError, match=r"store.*videos.*Check the path"):
        ClipLoader(tmp_path / "missing")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/text.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"text\.mp4"):
        ClipLoader(tmp_path)
    with pytest.raises(InputError, match="has no class"):
        ClipLoader(tmp_path / "a")
    unlabelled = Recorded("0", None, None, {"video": played["run/hevc"]})
    with pytest.raises(InputError, match="not one video with a class"):
        ClipLoader(write_store(tmp_path / "store", [unlabelled]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_len": 41}, "jump/b_frames, has 40"),
        ({"classes": ["jump", "runs", "走"]}, "lacks 'run'"),
        ({"scale": (0.5, 2)}, "scale is"),
        ({"ratio": (2, 1)}, "ratio is"),
        ({"std": (1, 0, 1)}, "std above 0"),
        ({"frame_step": 0}, "frame_step must be"),
    ],
)
def test_mistakes_are_refused(store, options, message):
    with pytest.raises(InputError, match=message):
        ClipLoader(store, **options)
