"""A person takes over from the policy, and hands back."""

import csv
import threading

import numpy as np
import pytest

from egopipe_client import ClientError, Unsafe
from tests.support.clients import answered, at, patient, stepped
from tests.support.converting import convert


def guided(client, ticks, action):
    """Let a person ask for one action on these ticks, and return what is played."""
    return [client.step(at(tick), takeover=action).tolist() for tick in ticks]


def test_the_recording_has_what_was_played_who_chose_it_and_the_outcome(server, tmp_path):
    server.metadata["model_id"] = "abc"
    with patient(server.url, record=tmp_path / "out", fps=10, max_lag=99) as client:
        played = (
            stepped(client, range(2)) + guided(client, range(2, 5), [7, 8]) + stepped(client, range(5, 8))
        )
        client.executed([5, 1.5])
        client.end_episode(success=True)
        for success in True, False, None:
            stepped(client, range(2))
            client.end_episode(success)

    helped, *others = convert(tmp_path / "out").episodes
    assert played[2:5] == [[7, 8]] * 3
    assert helped.action.tolist() == [*played[:-1], [5, 1.5]]
    assert helped.marks["intervention"].tolist() == [False] * 2 + [True] * 3 + [False] * 3
    assert np.flatnonzero(helped.marks["awaiting_policy"]).tolist() == [
        5
    ]  # until the policy has planned anew
    assert helped.marks["success"].tolist() == [False] * 7 + [True]
    assert [each.succeeded for each in (helped, *others)] == [True, True, False, None]
    with (tmp_path / "out/trials.csv").open() as file:
        trials = [(row["success"], row["takeovers"], row["model"]) for row in csv.DictReader(file)]
    assert trials == [("0", "1", "abc"), ("1", "0", "abc"), ("0", "0", "abc")]


@pytest.mark.parametrize(("chunking", "first"), [("plain", 0), ("guided", 1)])
def test_nothing_that_was_planned_before_a_takeover_plays_after_it(server, caplog, chunking, first):
    with patient(server.url, chunking=chunking) as client:
        stepped(client, range(3))
        server.answers = threading.Semaphore(0)
        client.step(at(3))  # it asks for a chunk, which is still on its way when the person has let go
        guided(client, [4], [50, 50])
        assert client.step(at(5)).tolist() == [50, 50] and client.holding
        server.answers.release(99)
        answered(client)
        assert stepped(client, range(6, 9)) == [[50, 50], [6, first], [6, first + 1]]
        assert not client.holding and not caplog.text
    if chunking == "guided":  # the new chunk continues the hold
        assert server.requests[2]["previous"][0].tolist() == [50, 50]


def test_the_step_limit_holds_on_taking_over_and_on_handing_back(server):
    with patient(server.url, max_step=0.5) as client:
        played = stepped(client, range(2)) + guided(client, range(2, 30), [9, -9])
        played += stepped(client, range(30, 40), see=lambda tick: at(0))
        assert len(server.requests) < 7  # none is made while the person has control
    assert played[29] == [9, -9] and played[-1][0] < 9
    assert np.abs(np.diff(played, axis=0)).max() == 0.5


def test_a_person_can_move_a_joint_that_the_recordings_never_moved(server):
    server.metadata |= {"action_step": [0, 1], "action_range": [[0, 0], [0, 6]], "fps": 2}
    with patient(server.url, max_step=None) as client:
        stepped(client, [0])
        assert guided(client, range(1, 4), [6, 0]) == [[2, 0], [4, 0], [6, 0]]
        back = [action[0] for action in stepped(client, range(4, 9), see=lambda tick: at(0))]
    assert back == [6, 4.5, 3, 1.5, 0]  # in the two seconds that such a joint takes


def test_a_person_can_take_over_from_a_policy_that_a_warning_has_stopped(server):
    with patient(server.url) as client:
        stepped(client, range(3))
        server.extra["warnings"] = ["The state is far outside the recorded range."]
        with pytest.raises(Unsafe):
            stepped(client, range(3, 5))
        with pytest.raises(Unsafe):
            client.step(at(4))
        assert guided(client, [4], [1, 1]) == [[1, 1]]
        with pytest.raises(Unsafe):  # the policy is checked again
            stepped(client, range(5, 7))


def test_a_person_can_take_over_after_a_warning_about_the_first_observation(server):
    server.metadata["targets"] = [0, 1]
    server.extra["warnings"] = ["The state is far outside the recorded range."]
    with patient(server.url, max_step=0.5) as client:
        with pytest.raises(Unsafe):
            client.step(at(3))
        assert guided(client, [3, 3], [9, 9]) == [[3.5, 0.5], [4, 1]]  # from where the joints stand
        with pytest.raises(Unsafe):
            stepped(client, range(4, 6))


def test_an_action_in_the_wrong_place_or_form_is_refused(server):
    with patient(server.url) as client:
        with pytest.raises(ClientError, match="after"):
            client.executed([0, 0])
        with pytest.raises(ClientError, match="takeover="):
            client.step(at(0) | {"action": [0, 0]})
        for wrong in True, [1], [1, np.nan], {"pan": 1, "lift": 2}:
            with pytest.raises(ClientError, match="2 finite numbers"):
                client.step(at(0), takeover=wrong)
