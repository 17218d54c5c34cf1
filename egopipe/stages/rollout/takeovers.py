"""When a suite's expert takes over from a policy, as a person would, and when it hands back."""

from collections.abc import Sequence

import numpy as np

# Differences between actions are measured in each dimension's recorded range.
_ASTRAY = 2.0  # the summed difference at which the expert takes over
_AGREED = 0.1  # the mean difference below which it hands back
_LEAST_STEPS = 8  # of a takeover, and over which that mean is taken


class Supervisor:
    """Watches one episode, and says who plays its next stretch of steps.

    The differences from the expert's actions are summed with their signs. So jitter cancels, a wrong move
    counts at once, and a policy that is stuck slightly off the mark is noticed in time.
    """

    def __init__(self, action_range: Sequence[Sequence[float]]) -> None:
        self._least, self._most = np.array(action_range, np.float64).T
        self._width = np.where(self._most > self._least, self._most - self._least, np.inf)
        self._differences = np.zeros((0, len(self._width)))  # since control last changed hands
        self.has_control = False

    def watch(self, planned: np.ndarray, advice: np.ndarray) -> None:
        """Compare the policy's actions for the last steps with the expert's, whichever of them ran."""
        own, experts = (rows.clip(self._least, self._most) for rows in (planned, advice))
        self._differences = differences = np.vstack([self._differences, (own - experts) / self._width])
        if self.has_control:
            recent = differences[-_LEAST_STEPS:]
            changes = len(recent) == _LEAST_STEPS and np.abs(recent.mean(axis=0)).max() < _AGREED
        else:
            changes = np.abs(differences.sum(axis=0)).max() > _ASTRAY
        if changes:
            self.has_control, self._differences = not self.has_control, differences[:0]
