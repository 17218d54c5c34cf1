"""LeRobot's own ACT, Diffusion Policy and SmolVLA, as models of egopipe."""
