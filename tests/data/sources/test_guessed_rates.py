"""A rate or a colour order that is only guessed may train a model, but nothing that it would spoil."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from egopipe.actions import ActionSpace
from egopipe.config.actions import ActionSettings
from egopipe.data.sources.io.timeline import is_rate_guessed
from egopipe.policy.recorded import recorded_in
from egopipe_client import Client, ClientError
from tests.support.converting import convert, stop_of
from tests.support.formats import jpeg, padded
from tests.support.motions import following, wave, write_demos
from tests.support.rollouts import toy_robot, write_toy_model
from tests.support.serving import serving

OWN_STATE = {"state": ["observations/joints"]}


def with_alohas_keys(folder, width, has_jpegs=False, **attributes):
    folder.mkdir()
    for episode in range(3):
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = following(wave(episode, 31, width))
            file.attrs.update(attributes)
            if has_jpegs:
                frames = np.random.default_rng(episode).integers(0, 256, (30, 16, 16, 3), np.uint8)
                file["observations/images/top"] = padded([*map(jpeg, frames)])
    return folder


def with_its_own_state(folder, width):
    for path in with_alohas_keys(folder, width).iterdir():
        with h5py.File(path, "a") as file:
            file.move("observations/qpos", "observations/joints")
    return folder


def as_robomimic(folder, width):
    state, action = following(wave(0, 31, width))
    write_demos(folder / "lift.hdf5", [{"obs/joint_pos": state, "actions": action}])
    return folder


def recorded(store):
    space = ActionSpace(ActionSettings(), store.state_dim, store.action_dim)
    return recorded_in(store, [each.id for each in store.episodes], space)


@pytest.mark.parametrize(
    ("write", "width", "stated", "settings", "fps", "is_guessed"),
    [
        (with_alohas_keys, 14, {}, {}, 50, False),
        (with_alohas_keys, 7, {}, {}, 50, False),
        (with_its_own_state, 7, {}, OWN_STATE, 50, True),
        (with_alohas_keys, 7, {"fps": 15}, {}, 15, False),
        (with_alohas_keys, 7, {}, {"fps": 15}, 15, False),
        (as_robomimic, 7, {}, {}, 20, True),
    ],
)
def test_a_model_knows_whether_its_rate_is_a_guess(tmp_path, write, width, stated, settings, fps, is_guessed):
    store = convert(write(tmp_path / "source", width, **stated), settings)
    assert (store.episodes[0].fps, recorded(store)["fps_is_guessed"]) == (fps, is_guessed)


def test_the_notes_of_release_0_2_say_so_too():
    assert is_rate_guessed(["monday: No control_freq is recorded, so 20 fps is assumed. `fps` changes it."])
    assert not is_rate_guessed(["RLDS records no frame rate, so 5 is assumed. Set `fps` if that is wrong."])


def test_a_guessed_rate_trains_but_drives_no_robot_until_it_is_stated(tmp_path):
    source = with_its_own_state(tmp_path / "source", 2)
    assert not stop_of(source, OWN_STATE)
    robot = replace(toy_robot(), recorded=recorded(convert(source, OWN_STATE)))
    with serving(write_toy_model(tmp_path / "model.ckpt", robot)) as url:
        with pytest.raises(ClientError, match=r"guess.*`fps`"):
            Client(url)
        with Client(url, fps=15) as client:
            assert client.fps == 15


def test_rows_that_were_chosen_by_a_guessed_rate_do_not_train(tmp_path):
    source = with_its_own_state(tmp_path / "source", 3)
    assert "wrong_rate" in stop_of(source, OWN_STATE | {"resample": 10})
    assert not stop_of(source, OWN_STATE | {"resample": 10, "fps": 20})


@pytest.mark.parametrize(
    ("width", "settings", "stops"), [(14, {}, False), (6, {}, True), (6, {"color_order": "rgb"}, False)]
)
def test_only_alohas_own_jpegs_are_known_to_be_bgr(tmp_path, width, settings, stops):
    source = with_alohas_keys(tmp_path / "source", width, has_jpegs=True)
    assert ("swapped_colors" in stop_of(source, settings)) == stops
