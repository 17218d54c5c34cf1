import numpy as np
import pytest

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.data.sources.formats.sample import ensure_sample, recorder
from egopipe.data.sources.formats.sample.motion import demonstrate
from egopipe.data.sources.formats.sample.scene import draw
from tests.support.converting import convert, warnings_of


@pytest.fixture(autouse=True)
def few_episodes(monkeypatch):
    monkeypatch.setattr(recorder, "EPISODES", 2)


def test_the_sample_goes_through_the_lerobot_reader_and_says_it_is_generated(tmp_path, capsys):
    store = convert("sample:aloha_pen", results=tmp_path)
    episode, expected = store.episodes[1], demonstrate(1)
    assert (store.manifest.about["format"], store.manifest.generated) == ("LeRobot v3.0", True)
    assert episode.cameras == ("cam_high", "cam_left_wrist", "cam_right_wrist")
    assert (episode.fps, episode.tasks, store.action_dim) == (50, ("uncap the pen",), 14)
    assert np.array_equal(episode.action, expected.action)
    for camera in episode.cameras:
        assert np.abs(episode.frames(camera, [40]).astype(int) - draw(expected, 40, camera)).mean() < 3
    assert warnings_of(store) == ""
    assert "generated data" in capsys.readouterr().err
    assert "This data is generated" in (store.path / "report.html").read_text("utf-8")


def test_the_sample_is_the_same_every_time_even_after_an_interruption(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(recorder, "draw", lambda *_: 1 / 0)
        ensure_sample("aloha_pen", tmp_path / "a")
    first, second = (ensure_sample("aloha_pen", tmp_path / name) for name in "ab")
    assert FileDigests().of_tree(first) == FileDigests().of_tree(second)
    assert not list(tmp_path.rglob("*.partial"))


def explained(features, targets):
    """The share of variance that a linear fit on half the episodes explains in the other half."""
    features = np.c_[features, np.ones(len(features))]
    weights = np.linalg.lstsq(features[::2], targets[::2])[0]
    return 1 - np.square(features[1::2] @ weights - targets[1::2]).sum() / (
        targets[1::2].var(0).sum() * len(targets[1::2])
    )


def test_only_the_cameras_show_where_the_arms_will_go():
    episodes = [demonstrate(seed) for seed in range(100)]
    goals = np.array([episode.action[-1] for episode in episodes])
    barrels = [np.argwhere(np.diff(draw(e, 20, "cam_high").astype(int))[..., 1] > 100) for e in episodes]
    assert explained(np.array([pixels.mean(axis=0) for pixels in barrels]), goals) > 0.7
    assert explained(np.array([episode.state[20] for episode in episodes]), goals) < 0.05
    grippers = np.concatenate([episode.state[:, [6, 13]] for episode in episodes])
    assert (grippers.min() >= 0, grippers.max()) == (True, 1)


def test_an_unknown_sample(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'aloha_pen'"):
        ensure_sample("aloha_pem", tmp_path)
