"""An episode's first state is compared with the recorded starts."""

import numpy as np
import pytest

from egopipe_client import Unsafe
from egopipe_client.guards.ranges import start_warnings
from tests.support.clients import at, patient

HOME = np.array([0.0, -70, 65, 40, -25, 2])
ARM = {"state_range": [[-100, 100]] * 6, "state_start": np.c_[HOME - 2, HOME + 2].tolist()}
GANTRY = {"state_range": [[0, 500]] * 3, "state_start": [[290, 310], [140, 160], [400, 420]]}


@pytest.mark.parametrize(
    ("recorded", "state", "cause"),
    [
        (ARM, np.radians(HOME), "radians"),
        (GANTRY, [0.3, 0.15, 0.41], "metres"),
        (ARM, HOME[[0, 2, 1, 3, 4, 5]], "'state[1]' and 'state[2]'"),
        (GANTRY, [150, 300, 410], "'state[0]' and 'state[1]'"),
    ],
)
def test_the_cause_is_named(recorded, state, cause):
    (warning,) = start_warnings(recorded, np.array(state))
    assert cause in warning


def test_a_robot_may_start_elsewhere():
    for state in [HOME, np.zeros(6), *np.random.default_rng(0).uniform(-100, 100, (300, 6))]:
        assert not start_warnings(ARM, state)
    in_radians = {"state_range": [[-2, 2]] * 3, "state_start": [[0, 0]] * 3}
    assert not start_warnings(in_radians, np.array([1.5, -1.2, 1]))


@pytest.mark.parametrize("closed", [0.8, 1.3])
@pytest.mark.parametrize("arms", [1, 2])
def test_a_gripper_that_starts_closed_is_in_no_other_unit(arms, closed):
    home = np.tile([*HOME[:5], 80], arms)
    recorded = {"state_range": [[-100, 100]] * 6 * arms, "state_start": np.c_[home - 2, home + 2].tolist()}
    assert not start_warnings(recorded, np.tile([*HOME[:5], closed], arms))
    assert "radians" in start_warnings(recorded, np.radians(home))[0]


def test_the_client_plays_nothing_from_a_start_in_radians(server):
    server.metadata |= {"state_range": [[-100, 100]] * 2, "state_start": [[58, 62], [-82, -78]]}
    with patient(server.url) as client:
        with pytest.raises(Unsafe, match="radians"):
            client.step(at(0) | {"state": np.radians([60, -80])})
        client.end_episode()
        assert client.step(at(0) | {"state": [60, -80]}).tolist() == [60, 0]
