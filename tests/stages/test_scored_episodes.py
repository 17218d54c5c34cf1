"""Which episodes of a dataset with attempts a model file is scored on."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from egopipe.base.errors import InputError
from egopipe.stages.evaluate import other_data
from tests.support.stores import random_episodes, write_store


def test_a_policys_successes_are_scored_only_without_demonstrations_and_with_a_warning(tmp_path, monkeypatch):
    shown, tried = random_episodes([5, 5], cameras=())
    tried = replace(tried, is_attempt=True, outcome="succeeded")
    monkeypatch.setattr(other_data, "refuse_a_misfit", MagicMock())
    monkeypatch.setattr(other_data, "refuse_unless_it_can_tell", MagicMock())
    monkeypatch.setattr(other_data, "split_of", lambda *_: MagicMock(repeats=lambda _: ()))  # no twins

    def scored(name, episodes, seen):
        monkeypatch.setattr(other_data, "seen_episodes", lambda *_: (seen, True))
        store = write_store(tmp_path / name, episodes)
        dataset, facts = other_data.as_test_set(MagicMock(), (), MagicMock(), name, store)
        return dataset.held_out_ids, facts["warning"]

    assert scored("unseen", [shown, tried], []) == ({shown.id}, None)
    with pytest.raises(InputError, match=r"are attempts.*demonstrations"):
        scored("seen", [shown, tried], [shown.id])
    ids, warning = scored("alone", [tried], [])
    assert ids == {tried.id} and "policy's own" in warning
