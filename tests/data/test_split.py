import pytest

from egopipe.data.split import held_out_ids

IDS = [str(number) for number in range(4000)]


@pytest.mark.parametrize("share", [0.05, 0.3])
def test_the_share_is_met_and_more_recordings_move_none_across(share):
    held_out = held_out_ids(IDS, share)
    assert len(held_out) / len(IDS) == pytest.approx(share, abs=0.015)
    assert held_out_ids(IDS[:200], share) == held_out & set(IDS[:200])


@pytest.mark.parametrize("share", [1e-9, 1 - 1e-9])
def test_neither_side_is_empty_with_two_episodes(share):
    assert len(held_out_ids(["a", "b"], share)) == 1


def test_nothing_is_held_out_of_one_episode_or_at_share_zero():
    assert held_out_ids(["a"], 0.5) == held_out_ids(IDS, 0) == set()
