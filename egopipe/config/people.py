"""Which of a run's datasets are people whose moves are trained as a robot's."""

from collections.abc import Mapping

from egopipe.config.datasets import DatasetConfig
from egopipe.config.runs import RunConfig


def taught_robots(run: RunConfig, datasets: Mapping[str, DatasetConfig]) -> dict[str, str]:
    """Return the robot's dataset for each dataset of people that is retargeted.

    Both must have `actions.relative`. Of several such robots, people teach the one with the most weight.
    """
    relative = {name: datasets[name].actions for name in run.shares if datasets[name].actions.relative}
    people = [name for name, actions in relative.items() if actions.convention == "egocentric"]
    robots = [name for name in relative if name not in people]
    return dict.fromkeys(people, max(robots, key=run.shares.__getitem__)) if robots else {}


def body_names(run: RunConfig, datasets: Mapping[str, DatasetConfig]) -> list[str]:
    """Return the datasets that the run's model can act as."""
    people = taught_robots(run, datasets)
    return [name for name in run.shares if name not in people]


def teachers_of(robot: str, run: RunConfig, datasets: Mapping[str, DatasetConfig]) -> list[str]:
    """Return a robot's dataset, and then those of the people who are trained as that robot."""
    return [robot, *(people for people, taught in taught_robots(run, datasets).items() if taught == robot)]
