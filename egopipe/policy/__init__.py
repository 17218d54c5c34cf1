"""Load a model file as a function from an observation to actions in the robot's units."""

from egopipe.policy.inference import Policy, load_policy

__all__ = ["Policy", "load_policy"]
