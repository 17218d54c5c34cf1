"""Model files that release 0.2 wrote with LeRobot 0.6 act the same today."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.release.versions import Version, unpack_release
from tests.support.files import ROOT
from tests.support.lerobot_policies import SMALL

EARLIER_LEROBOT = Path(sys.prefix, "lerobot-0.6")


@pytest.mark.skipif(not EARLIER_LEROBOT.exists(), reason="`make test-lerobot` installs LeRobot 0.6 for this")
def test_each_policy_gives_the_actions_that_it_gave(tmp_path, tmp_path_factory):
    release = replace(unpack_release("0.2", tmp_path_factory), packages=(EARLIER_LEROBOT,))
    before = release.script("lerobot_models.py", "write", cwd=tmp_path)
    after = Version("today", ROOT).checked(tmp_path).script("lerobot_models.py", cwd=tmp_path)
    assert before["lerobot"] == "0.6.1" != after["lerobot"]
    for policy in SMALL:
        assert np.std(before["actions"][policy], axis=0).min() > 0
        np.testing.assert_allclose(after["actions"][policy], before["actions"][policy], atol=1e-5)
