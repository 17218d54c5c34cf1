"""A simulator: a cart on a rail, which is to be driven to a goal."""

from typing import ClassVar

from egopipe import Environment, Suite, Task, Transition

GOALS = {"left": 0.2, "right": 0.8, "end": 1.0}


class Rail(Environment):
    action_dim, fps, max_steps = 1, 10, 12
    options: ClassVar = {"speed": 0.06}

    def reset(self, seed):
        self.goal = GOALS[self.setup.task]
        self.place = seed * 7 % 10 / 10 + 0.03

    def step(self, action):
        self.place += {**self.options, **self.setup.options}["speed"] * float(action.clip(-1, 1)[0])
        distance = abs(self.goal - self.place)
        return Transition(reward=-distance, success=distance < 0.05, is_last=distance < 0.05)

    def keys(self):
        return ["place", "eye"]

    def read(self, key):
        import numpy as np  # here, since the Snakefile imports this module

        if key == "place":
            return [self.place]
        image = np.full((16, 16, 3), 60, np.uint8)
        image[:, : max(0, round(16 * self.place))] = 200
        return image


def drive(rail):
    return [1.0 if rail.goal > rail.place else -1.0]


RAIL = Suite(
    [
        Task("left", Rail, "drive to the left", tier="easy", expert=drive),
        Task("right", Rail, "drive to the right", tier="easy", expert=drive, other_wordings=("go right",)),
        Task("end", Rail, "drive to the end", tier="hard", expert=drive),
    ],
    package="egopipe-toy",
)
