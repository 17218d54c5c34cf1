"""Wraps LeRobot's own ACT, Diffusion Policy and SmolVLA as egopipe models."""
