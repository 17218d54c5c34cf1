"""Compare the order of an environment's joints with the recordings', where both name them."""

import math
from collections.abc import Sequence

from egopipe.actions.naming import Vector, places_in
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.wiring import EnvSpec, PolicySpec, Wiring


def require_one_order(policy: PolicySpec, env: EnvSpec, wiring: Wiring, settings: RolloutSettings) -> None:
    """Raise if a joint of the state or the action has another place in the environment."""
    faults = [
        _order_fault("state", policy.state_names, _state_names(wiring.state, policy, env), policy),
        _order_fault("action", policy.action_names, env.dimension_names.get("action", ()), policy),
    ]
    if listed := "".join(f"\n- {fault}" for fault in faults if fault):
        raise InputError(f"A policy for {policy.dataset} cannot act in {settings.env}:{listed}")


def _state_names(keys: Sequence[str], policy: PolicySpec, env: EnvSpec) -> list[str]:
    """Return the environment's names for the dimensions that the policy reads. A key names a lone number."""
    names: list[str] = []
    for key in keys:
        width = math.prod(env.shapes.get(key, ()))
        names += env.dimension_names.get(key) or ([key.rpartition("/")[2]] if width == 1 else [""] * width)
    if len(names) == policy.intake.get("state_width"):
        return [names[dimension] for dimension in policy.intake["state_kept"]]
    return names


def _order_fault(
    what: str, recorded: Sequence[str] | None, given: Sequence[str], policy: PolicySpec
) -> str | None:
    if not recorded or len(recorded) != len(given):
        return None
    places = places_in(Vector(len(recorded), recorded), Vector(len(given), given))
    moved = [f"{recorded[n]} at {at} and not {n}" for n, at in enumerate(places) if at not in (None, n)]
    if not moved:
        return None
    keys = ", or the observation's keys in the recorded order in rollout.state" if what == "state" else ""
    return (
        f"The environment's {what} has its joints in another order than the recordings: {some(moved)}. List "
        f"them in its order in datasets.{policy.dataset}.{what}{keys}."
    )
