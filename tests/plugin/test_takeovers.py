"""A suite's expert takes over from a policy that goes astray."""

from pathlib import Path

import numpy as np
import pytest

from egopipe import Setup
from egopipe.cli import main
from egopipe.stages.rollout.takeovers import Supervisor
from tests.support.converting import convert
from tests.support.models import make_robot, write_model


def test_the_executed_actions_are_recorded_and_no_result_is_written(plugin, tmp_path, monkeypatch, capsys):
    from egopipe_toy.simulator import Rail, drive

    monkeypatch.chdir(tmp_path)
    own = {"cameras": {"eye": (16, 16)}, "fps": 10, "recorded": {"action_range": [[-1, 1]]}}
    write_model(Path("model.ckpt"), [make_robot("cart", {"horizon": 2}, 1, 1, **own)])
    keys = ["--episodes=6", "--seed=0", "--execute=2", "--set=tasks=[left]", "--set=max_steps=40"]
    with pytest.raises(SystemExit, match="0"):
        main(["rollout", "--checkpoint=model.ckpt", "--env=rail", "--record=out", "--expert", *keys])

    episodes, helped = convert(tmp_path / "out").episodes, 0
    for seed, episode in enumerate(episodes):
        rail, by_expert = Rail(Setup("left")), episode.marks["intervention"]
        rail.reset(seed)
        for state, action, is_experts in zip(episode.state, episode.action, by_expert, strict=True):
            assert state == pytest.approx(rail.read("place"))
            assert (action.tolist() == drive(rail)) == is_experts
            rail.step(action)
        assert episode.succeeded and not by_expert[0]
        helped += by_expert.any()
    assert helped and f"by itself in {len(episodes) - helped}." in capsys.readouterr().out
    assert not list(tmp_path.rglob("rollout.json"))


def who_plays(differences):
    """Return, for each stretch of four steps, whether the expert has control after it."""
    supervisor, control = Supervisor([[-1, 1], [5, 5]]), []
    for stretch in np.reshape(differences, (-1, 4)):
        supervisor.watch(np.stack([stretch, np.full(4, 5.1)], axis=1), np.tile([0.0, 5.0], (4, 1)))
        control.append(supervisor.has_control)
    return control


def test_jitter_is_left_alone_and_a_wrong_move_or_a_stall_is_not():
    assert not any(who_plays([1, -1] * 100))
    assert who_plays([1] * 16 + [0] * 12) == [False, True, True, True, True, False, False]
    assert who_plays([0.11] * 40).index(True) == 9
