"""Arms that were trained on other tasks are compared on those that they share."""

from types import SimpleNamespace

import pytest

from egopipe.base.errors import InputError
from egopipe.config.rollout import RolloutSettings
from egopipe.stages.compare.abtest.run import _by_rollouts

TEST = SimpleNamespace(
    name="people",
    seeds=[0],
    settings=SimpleNamespace(margin=0.05),
    arms=SimpleNamespace(runs={"a": SimpleNamespace(rollout=RolloutSettings(env="metaworld", episodes=2))}),
)


def outcomes(**arms):
    return {
        (arm, 0): {
            "episodes": [
                {"task": task, "success": bool(each), "score": each}
                for task, own in tasks.items()
                for each in own
            ]
        }
        for arm, tasks in arms.items()
    }


def test_a_task_of_one_arm_is_listed_and_left_out_of_the_verdict():
    played = outcomes(a={"push": [1, 0]}, b={"drawer": [0, 0], "push": [1, 1]})
    values, comparison, simulation = _by_rollouts(TEST, "success_rate", played)
    assert (values, comparison.difference.mean) == ({("a", 0): 0.5, ("b", 0): 1}, 0.5)
    assert simulation["tasks"] == {"push": {"a": 0.5, "b": 1}, "drawer": {"b": 0}}


def test_arms_without_a_shared_task_are_refused():
    with pytest.raises(InputError, match=r"rollout\.tasks"):
        _by_rollouts(TEST, "success_rate", outcomes(a={"push": [1, 0]}, b={"drawer": [1, 1]}))
