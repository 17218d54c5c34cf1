"""Register the policy type `egopipe` with LeRobot, which finds the other modules by their names."""

from lerobot_policy_egopipe.configuration_egopipe import EgopipeConfig

__all__ = ["EgopipeConfig"]
