"""Exports pi0.5 as a folder that openpi or LeRobot loads."""
