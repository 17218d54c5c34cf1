"""A line that a stop offers keeps what the config already says, since pasting it replaces that."""

import numpy as np
import pytest

from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.finding import Finding, exclusion, keeping_settings
from tests.support.converting import convert, stop_of
from tests.support.motions import following, remedy_in, wave, write_motions

NAMES = [*"abc"]


def test_an_exclusion_and_a_rescaling_keep_the_earlier_ones(tmp_path):
    true = [following(30 * wave(number, 61, 3) + 60) for number in range(8)]
    factors = {1: 0.01, 5: 1000}
    recorded = [tuple(rows * factors.get(n, 1) for rows in each) for n, each in enumerate(true)]
    source = write_motions(tmp_path / "source", recorded, NAMES, NAMES)
    given = {"episodes": {"exclude": ["0"]}, "rescale": [{"episodes": ["1"], "factor": 100}]}
    stop = stop_of(source, given)
    assert remedy_in(stop, "episodes") == {"episodes": {"exclude": ["0", "5"]}}
    stored = convert(source, given | remedy_in(stop, "rescale")).episodes
    np.testing.assert_allclose([each.action for each in stored], [each[1] for each in true[1:]], rtol=1e-5)


@pytest.mark.parametrize(
    ("key", "given", "offered", "whole"),
    [
        (
            "episodes",
            {"holdout": ["2"]},
            "{exclude_failed: true}",
            {"holdout": ["2"], "exclude_failed": True},
        ),
        (
            "recordings",
            {"a": {"color_order": "bgr"}},
            '{"b": {"color_order": "bgr"}}',
            {"a": {"color_order": "bgr"}, "b": {"color_order": "bgr"}},
        ),
        ("actions", {"horizon": 7}, '{wrap: {"yaw": radians}}', {"horizon": 7, "wrap": {"yaw": "radians"}}),
    ],
)
def test_other_lines_keep_their_keys_too(key, given, offered, whole):
    settings = DatasetConfig.model_validate({"source": "x", key: given})
    (finding,) = keeping_settings([Finding(f"Set `{key}: {offered}`.")], settings)
    assert remedy_in(finding.text, key) == {key: whole}


def test_a_list_that_is_cut_short_still_shows_that():
    settings = DatasetConfig.model_validate({"source": "x", "episodes": {"exclude": ["1"]}})
    (finding,) = keeping_settings([Finding(exclusion([str(n) for n in range(0, 60, 2)]))], settings)
    assert '["1", "0", "2", ' in finding.text and '"22", ...]' in finding.text
