"""Hold a traced graph against `Policy.infer` before it is published."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

from egopipe.base.text import one_line
from egopipe.commands.export.onnx.graph import ACTIONS, IMAGES, STORED, Feed, inputs_of, prompts_of, refusal
from egopipe.images import resize
from egopipe.policy import Policy
from egopipe.policy.observations import AS_STORED, check_observation

TOLERANCE = 1e-3  # of each action's range
_LEAST_RANGE = 0.01  # of the widest, for an action that never moves
_MOST_LEVELS = 3  # of 255, by which two filters' rounding may move a pixel
_SAMPLES, _PATCHES = 6, 6  # a frame blends this many random colours along each side


def check_policy_graph(graph: onnx.ModelProto, policy: Policy, feed: Feed, what: object) -> float:
    """Compare the graph with the policy on a batch of requests, and remove the outputs that served for that.

    Resizing is compared by itself, so that its rounding can neither fail nor excuse the rest. Returns the
    largest difference, as a fraction of the actions' range.
    """
    stored = _run(graph, feed, what)
    del graph.graph.output[1:]
    observations = []
    for row, sent in enumerate(observations_of(feed, policy)):
        checked = check_observation(sent, policy.robot, policy.cameras, None)
        frames = {name: stored[STORED + name][row] for name in policy.cameras}
        for name, own in frames.items():
            if (levels := np.abs(own.astype(int) - checked.frames[name]).max()) > _MOST_LEVELS:
                raise refusal(what, f"its frames of {name} differ from `infer`'s by {levels} levels of 255")
        window = _window(checked.state, frames, policy.robot.history is not None)
        observations.append(window | {"prompt": checked.prompt, AS_STORED: True})
    expected = policy.infer_batch(observations, feed.get("noise"))
    spans = np.ptp(
        np.vstack([*expected, *np.transpose(policy.guard.recorded.get("action_range", []))]), axis=0
    )
    spans = np.maximum(spans, _LEAST_RANGE * spans.max() or 1)
    # The first is one request alone, as a robot makes it, through the graph as it will be saved.
    alone = _run(graph, {name: each[:1] for name, each in feed.items()}, what)[ACTIONS]
    errors = np.vstack([alone - expected[:1], stored[ACTIONS] - expected])
    if not (difference := float(np.max(np.abs(errors) / spans))) <= TOLERANCE:
        raise refusal(what, f"its actions differ from `infer`'s by {difference:.2g} of their range")
    return difference


def check_poses_graph(graph: onnx.ModelProto, policy: Policy, feed: Feed, what: object) -> None:
    """Compare the graph with the guard's own geometry."""
    poses, state, found = policy.guard.poses, feed["state"], _run(graph, feed, what)
    assert poses
    expected = *poses.values(state, feed[ACTIONS]), poses.distance(state[0], feed["other"])
    if not all(np.allclose(*pair, atol=TOLERANCE) for pair in zip(found.values(), expected, strict=True)):
        raise refusal(what, "it measures poses differently from the server's guard")


def random_poses(policy: Policy) -> Feed:
    """Draw inputs for the graph of the guard's geometry: a state, its chunk, and another state."""
    shape = policy.robot.actions.ticks + 2, policy.robot.state_dim
    rows = np.random.default_rng(0).standard_normal(shape, np.float32)
    return {"state": rows[:1], ACTIONS: rows[2:, : policy.robot.action_dim], "other": rows[1]}


def random_feed(policy: Policy) -> Feed:
    """Draw inputs for the graph: states within the recorded range, smooth frames, noise and tasks."""
    random, expected, feed = np.random.default_rng(0), policy.guard.expected, {}
    for name, (kind, shape) in inputs_of(policy).items():
        size = [_SAMPLES, *(each for each in shape[1:] if isinstance(each, int))]
        if name == "state":
            size = [*size[: len(shape) - 1], expected.state_width or expected.state_dim]
            values = random.uniform(-1, 1, size)
            if ends := policy.guard.recorded.get("state_range"):
                kept = list(expected.state_kept) or slice(None)
                low, high = np.transpose(ends)
                values[..., kept] = random.uniform(low, high, (*size[:-1], len(ends)))
        elif name.startswith(IMAGES):
            camera, leading = expected.cameras[name.removeprefix(IMAGES)], size[: len(shape) - 3]
            height, width = (side if camera.box else 2 * side for side in camera.whole)
            patches = random.integers(0, 256, (np.prod(leading), _PATCHES, _PATCHES, 3), np.uint8)
            values = np.reshape(
                [resize(each, height, width) for each in patches], (*leading, height, width, 3)
            )
        elif name == "task":
            values = np.linspace(0, len(prompts_of(policy)) - 1, _SAMPLES).round()
        else:
            values = random.standard_normal(size)
        feed[name] = values.astype(kind)
    return feed


def observations_of(feed: Feed, policy: Policy) -> list[dict[str, Any]]:
    """Return each row of the graph's inputs as an observation for `infer`."""
    count, has_past = len(next(iter(feed.values()))), len(policy.history) > 1
    states = feed.get("state", np.zeros((count, len(policy.history), 0) if has_past else (count, 0)))
    return [
        _window(states[row], {name: feed[IMAGES + name][row] for name in policy.cameras}, has_past)
        | {"prompt": prompts_of(policy)[task]}
        for row, task in enumerate(feed.get("task", np.zeros(count, int)))
    ]


def _window(state: np.ndarray, frames: Mapping[str, np.ndarray], has_time_axis: bool) -> dict[str, Any]:
    """Return an observation, with `past` if the arrays have a time axis."""
    if not has_time_axis:
        return {"state": state, "images": frames}
    *past, present = (
        {"state": own, "images": {name: each[time] for name, each in frames.items()}}
        for time, own in enumerate(state)
    )
    return {**present, "past": past}


def _run(graph: onnx.ModelProto, feed: Feed, what: object) -> Feed:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its default ignores which cores this process may use
    try:
        session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(None, feed)
    except Exception as error:  # its errors share no narrower class
        raise refusal(what, f"onnxruntime cannot run its graph ({one_line(error):.300})") from error
    return dict(zip([each.name for each in session.get_outputs()], results, strict=True))
