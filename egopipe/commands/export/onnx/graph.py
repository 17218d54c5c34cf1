"""Trace a policy into ONNX graphs, through the functions that `Policy.infer` calls."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir.passes.common
import torch
from torch import Tensor, nn
from torch.export import Dim

from egopipe.base.errors import InputError
from egopipe.base.text import one_line
from egopipe.commands.export.onnx.arrays import Traced
from egopipe.policy import Policy
from egopipe.policy.guards.guard import Poses
from egopipe.policy.guards.observation import has_other_aspect
from egopipe.policy.observations import stored_frame
from egopipe.policy.robot import PackedObservation

ACTIONS, IMAGES, STORED = "actions", "images.", "stored."
_OPSET = 18  # the first with an antialiased Resize

Shape = Sequence[int | str]  # a word stands for a size that is free
Feed = dict[str, np.ndarray]  # a value for each input
Inputs = Mapping[str, tuple[str, Shape]]  # each input's type and shape


def inputs_of(policy: Policy) -> Inputs:
    """Describe the graph's inputs.

    A cropped camera's frames have the recorded size, and others any. As for `infer`, a state that the dataset
    selected from may be the whole one or the selection.
    """
    expected, inputs = policy.guard.expected, {}
    leading: Shape = ["batch", len(policy.history)] if len(policy.history) > 1 else ["batch"]
    if expected.state_dim:
        read, whole = expected.state_dim, expected.state_width
        inputs["state"] = "float32", [*leading, read if whole in (None, read) else f"width_{read}_or_{whole}"]
    for number, (name, camera) in enumerate(expected.cameras.items()):
        size = camera.whole if camera.box else (f"height{number}", f"width{number}")
        inputs[IMAGES + name] = "uint8", [*leading, *size, 3]
    if 0 not in policy.noise_shape:
        inputs["noise"] = "float32", ["batch", *policy.noise_shape]
    if policy.default_prompt is None:
        inputs["task"] = "int64", ["batch"]
    return inputs


def prompts_of(policy: Policy) -> Sequence[str]:
    """Return the prompts that the graph knows, in the order of its input `task`."""
    return policy.robot.tasks if policy.default_prompt is None else [policy.default_prompt]


class _WholePolicy(nn.Module):
    """Maps `inputs_of` the policy to its actions, and to each camera's frames as a store would hold them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self._robot, self._cameras = policy.model, policy.robot, policy.guard.expected.cameras
        self._names, self._frames = list(inputs_of(policy)), len(policy.history)
        prompts = list(prompts_of(policy))
        self._context, twice = self._host_context(prompts), self._host_context(2 * prompts)
        self._by_task = {key for key, each in self._context.items() if each.shape != twice[key].shape}

    def _host_context(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        state = np.zeros((len(prompts), self._robot.space.model_state_dim), np.float32)
        present = {name: np.ones(len(prompts), bool) for name in self._cameras}
        context = self.model.host_context(self._robot.name, prompts, state, present)
        return {key: each.float() if each.is_floating_point() else each for key, each in context.items()}

    def _selected(self, state: Tensor) -> Tensor:
        """Return the dimensions that the model reads. A state of a wrong width gets an index too large."""
        intake, count = self._robot.intake or {}, self._robot.state_dim
        if "state_kept" not in intake:
            return state
        width = torch.scalar_tensor(state.shape[-1], dtype=torch.long)
        as_it_is = torch.where(width == count, torch.arange(count), width)
        kept = torch.where(width == intake["state_width"], torch.tensor(intake["state_kept"]), as_it_is)
        return state.index_select(-1, kept)

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        robot, inputs = self._robot, dict(zip(self._names, given, strict=True))
        batch, untaken = given[0].shape[0], list[Tensor]()
        leading = (batch,) if robot.history is None else (batch, self._frames)
        sent = self._selected(inputs["state"]) if robot.state_dim else torch.zeros(*leading, 0)
        state: Any = Traced(sent.reshape(*leading, robot.state_dim), untaken)
        frames = {}
        for name in self._cameras:
            whole: Any = Traced(inputs[IMAGES + name].flatten(0, -4), untaken)
            frames[name] = _tensor(stored_frame(robot, robot.intake, name, whole)).unflatten(0, leading)
        task = inputs.get("task", torch.zeros(batch, dtype=torch.long))
        context = {
            key: each.index_select(0, task) if key in self._by_task else each
            for key, each in self._context.items()
        }
        packed = PackedObservation(robot.name, frames, {}, _tensor(robot.model_state(state)), context)
        noise = inputs.get("noise", torch.zeros(batch, 0))
        normalized: Any = Traced(
            self.model.sample_actions(packed.unpack(self.model.image_size), noise), untaken
        )
        actions = _tensor(robot.recorded_actions(robot.present_state(state), normalized))
        for condition in untaken:  # `infer` raises here, as for a pose that marks lost tracking
            actions = torch.where(condition, torch.nan, actions)
        for name, camera in self._cameras.items():
            if not camera.box:  # ONNX has no assertion, so a frame that would be stretched gets a bad index
                height, width = map(torch.scalar_tensor, inputs[IMAGES + name].shape[-3:-1])
                is_stretched = has_other_aspect(height, width, *camera.whole)
                actions = actions * torch.ones(1).index_select(0, is_stretched.long()[None])
        return actions, *frames.values()


class _PoseGeometry(nn.Module):
    """Computes both methods of the guard's `Poses`."""

    def __init__(self, poses: Poses) -> None:
        super().__init__()
        self._poses = poses

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        traced: list[Any] = [Traced(each, []) for each in given]
        state, actions, other = traced
        return *map(_tensor, self._poses.values(state, actions)), _tensor(
            self._poses.distance(state[0], other)
        )


def policy_graph(policy: Policy, example: Feed, what: object) -> onnx.ModelProto:
    """Trace the policy. After `actions`, each camera has an output that serves only to check the graph."""
    outputs = [ACTIONS, *(STORED + name for name in policy.cameras)]
    return _traced(_WholePolicy(policy), inputs_of(policy), example, outputs, what)


def poses_graph(policy: Policy, example: Feed, what: object) -> onnx.ModelProto:
    """Trace what the guard computes from poses, which the client has no code for."""
    assert policy.guard.poses
    inputs = {name: ("float32", each.shape) for name, each in example.items()}
    return _traced(
        _PoseGeometry(policy.guard.poses),
        inputs,
        example,
        ["state_values", "action_values", "distance"],
        what,
    )


def _traced(
    module: nn.Module, inputs: Inputs, example: Feed, outputs: Sequence[str], what: object
) -> onnx.ModelProto:
    words = dict.fromkeys(size for _, shape in inputs.values() for size in shape if isinstance(size, str))
    free = {word: Dim(word) for word in words}
    examples = tuple(torch.from_numpy(example[name]) for name in inputs)
    axes = tuple(
        {n: free[size] for n, size in enumerate(shape) if size in free} for _, shape in inputs.values()
    )
    for name in "torch.onnx", "onnxscript":  # their warnings ask nothing of the user
        logging.getLogger(name).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        module.eval()(*examples)  # or a cache, such as HPT's of positions, would keep the tracer's tensors
        try:
            traced = torch.export.export(module, examples, dynamic_shapes=(axes,) if free else None)
            program = torch.onnx.export(
                traced,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(axes,) if free else None,
                opset_version=_OPSET,
                verbose=False,
            )
        except RuntimeError as error:
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise refusal(what, f"torch cannot trace it ({one_line(cause):.300})") from error
    assert program
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # its tracebacks hold local paths
    return program.model_proto


def refusal(what: object, reason: str) -> InputError:
    return InputError(f"Cannot export {what} as ONNX: {reason}. `egopipe serve` runs any model as it is.")


def _tensor(traced: Any) -> Tensor:
    return traced.tensor
