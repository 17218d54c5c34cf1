"""Refuse to line a robot's moves up with people's by a calibration that `init` only guessed."""

from egopipe.config.runs import RunConfig
from egopipe.data.checks.finding import Finding, refuse, unaccepted
from egopipe.plan.dag import Dag
from egopipe.stages.train.leaks import start_of

_REMEDIES = {
    "extrinsics": "Give the camera's measured pose, or the moves point in other directions than people's.",
    "urdf.unit": "Set it to percent if LeRobot recorded without use_degrees, or the poses are wrong.",
    "step_size": "Give the radians that an action of 1 turns the hand. Joint velocities have none.",
    "gripper_range": "The closed value must come first, or the robot opens where people close.",
}


def refuse_a_guessed_calibration(dag: Dag, run: RunConfig, name: str) -> None:
    """Raise if a dataset's guesses are neither changed nor accepted, and the run depends on them."""
    settings = dag.config.dataset(name)
    findings = [
        Finding(f"actions.{key} is init's guess. {remedy}", kind="guessed_calibration", subject=entry)
        for key, remedy in _REMEDIES.items()
        if (entry := settings.actions.guess_entry(key)) in settings.guessed
    ]
    if unaccepted(findings, settings.accept) and _shares_its_moves(dag, run, name):
        heading = (
            f"The calibration of {name} is unchecked. `egopipe show --dataset {name}` helps to check it:"
        )
        refuse(findings, settings.accept, name, heading)


def _shares_its_moves(dag: Dag, run: RunConfig, name: str) -> bool:
    """Return whether the run, or the model that it starts from, has poses as another camera sees them.

    For a robot alone a wrong guess does no harm, since serving undoes what training did with it.
    """
    bodies = [dag.config.dataset(each).actions for each in run.shares]
    producer = dag.producer(run.init_from) if run.init_from else None
    # A start that another run has yet to provide is checked when this training begins.
    if run.init_from and (not producer or producer.receipt):
        from egopipe.policy.model_file import read_model_file

        start = read_model_file(dag.input_path(start_of(dag, run.init_from)))
        bodies += [each.actions for each in start.robots]
    own = dag.config.dataset(name).actions.extrinsics
    return any(
        each.convention in ("egocentric", "camera_frame") and each.extrinsics != own for each in bodies
    )
