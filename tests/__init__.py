"""A regular package, since draccus, which LeRobot needs, installs one of the same name."""
