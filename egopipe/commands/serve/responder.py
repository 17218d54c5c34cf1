"""Compute the reply to a client's message, independently of sockets."""

import os
import time
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from egopipe import __version__
from egopipe.base.errors import EgopipeError, InputError
from egopipe.commands.serve.dialects import Dialects
from egopipe.commands.serve.messages import unpack
from egopipe.config.rollout import CHUNKINGS, chunking_fault
from egopipe.policy import Policy
from egopipe.policy.model_file import TrainedModel, model_id
from egopipe.policy.motion import motion_metadata
from egopipe.policy.observations import AS_STORED
from egopipe.policy.robot import Robot
from egopipe.policy.safety import FrozenCameraDetector

METADATA_FORMAT_VERSION = 1
_MOST_PROMPTS_WARMED = 200
_LONGEST_ERROR = 1000  # an error may quote the client
_OVERRIDE = "No actions are given. If the robot is sound, run `egopipe serve --no-strict`."
_CHUNKING_KEYS = ("previous", "delay", "chunking")


class Responder:
    """Answers each message by itself. A client sends its own past, so no two clients' frames can mix.

    A request with a warning gets no actions, unless it says `on_warning: log`. With `strict` not even that
    one does, and with a `strict` of False every request does.
    """

    def __init__(
        self,
        trained: TrainedModel,
        policy: Policy,
        renames: Mapping[str, str] | None = None,
        strict: bool | None = None,
    ) -> None:
        self._policy, self._strict = policy, strict
        robot = policy.robot
        self._dialects = Dialects(robot, renames or {})
        self._chunkings = [way for way in CHUNKINGS if not chunking_fault(way, 0, policy.max_delay)]
        self.metadata = {
            "format_version": METADATA_FORMAT_VERSION,
            "egopipe": __version__,
            "model": trained.content.settings.model.name,
            **{f"model_{key}": trained.content.provenance.get(key) for key in ("date", "step")},
            "model_id": model_id(trained.content),
            "dataset": robot.name,
            "generated_data": robot.generated,
            "ema": trained.ema,
            "cameras": {name: robot.sent_size(name) for name in policy.cameras},
            "horizon": robot.actions.ticks,
            "history": policy.history,
            "camera_roles": {name: robot.role(name) for name in policy.cameras},
            "noise_shape": policy.noise_shape,
            "default_prompt": policy.default_prompt,
            **_joints(robot),
            "image_sizes": self._dialects.image_sizes(policy.cameras),
            "stretching": None,  # the client of 0.2 needs this key
            "chunkings": self._chunkings,
            "max_delay": policy.max_delay,
            "strict": strict,
        }

    @property
    def policy(self) -> Policy:
        return self._policy

    def warm_up(self) -> None:
        """Run dummy requests, so that no client waits for imports, allocations or kernel choices.

        They bring their own noise, which leaves the policy's seeded noise unused.
        """
        policy, robot, generator = self._policy, self._policy.robot, np.random.default_rng(0)
        observation = {
            "state": np.ones(robot.state_dim),  # not zeros, which are no valid pose
            "images": {
                name: generator.integers(0, 256, (2 * height, 2 * width, 3), np.uint8)
                for name, (height, width) in robot.cameras.items()
            },
            AS_STORED: True,
        }
        prompts = robot.tasks if policy.default_prompt is None else [policy.default_prompt]
        noise, nothing = (
            generator.standard_normal(policy.noise_shape, np.float32),
            np.zeros((0, robot.action_dim)),
        )
        # On a GPU each length of prompt has a graph of its own, which this request checks.
        for number, prompt in enumerate(
            prompts[: _MOST_PROMPTS_WARMED if policy.device.type == "cuda" else 1]
        ):
            request = policy.with_past([observation | {"prompt": prompt}])
            policy.infer(request, noise)
            for way in self._chunkings[1:]:
                if way == "trained" or number == 0:  # guided requests have no graph
                    policy.infer_batch([request], [noise], previous=[nothing], chunking=way)

    def new_watch(self) -> FrozenCameraDetector:
        """Return a frozen-camera detector for one connection. Only its own requests can show a freeze."""
        return FrozenCameraDetector(self._policy.guard)

    def respond(
        self, message: bytes | str, watch: FrozenCameraDetector | None = None
    ) -> dict[str, Any] | str:
        """Return the reply, or the text of an error. Nothing that a client sends makes this raise."""
        try:
            return self._infer(unpack(message), watch)
        except EgopipeError as error:
            return str(error)[:_LONGEST_ERROR]
        except Exception as error:
            if os.environ.get("EGOPIPE_DEBUG") == "1":
                traceback.print_exc()
            return f"Inference failed with {type(error).__name__}: {error}"[:_LONGEST_ERROR]

    def _infer(self, request: Any, watch: FrozenCameraDetector | None) -> dict[str, Any]:
        keys = request if isinstance(request, dict) else {}
        noise, chunking = (
            keys.pop("noise", None),
            {key: keys.pop(key) for key in _CHUNKING_KEYS if key in keys},
        )
        on_warning = keys.pop("on_warning", None)
        if on_warning is not None and str(on_warning) not in ("stop", "log"):
            raise InputError(f'on_warning is {on_warning!r:.40}. Give "stop" or "log".')
        observation = self._dialects.observation(request)
        started = time.perf_counter()
        result = self._policy.infer(observation, noise, **chunking)
        result["warnings"] += watch.warnings(observation) if watch else ()
        if result["warnings"] and self._strict is not False and (self._strict or on_warning != "log"):
            # A client that did not state `on_warning` may never read warnings, but it stops at an error.
            if on_warning != "stop":
                remedy = "The server runs with --strict." if self._strict else _OVERRIDE
                raise InputError(" ".join([*result["warnings"], remedy]))
            del result["actions"]
        return {**result, "policy_timing": {"infer_ms": milliseconds_since(started)}}


def _joints(robot: Robot) -> dict[str, Any]:
    """Describe a state of `state_dim` values in the order in which the policy takes it."""
    joints, intake = motion_metadata(robot), robot.intake or {}
    if intake.get("state_width") == robot.state_dim:  # the dataset only reordered it, and so does the policy
        kept, joints["state_kept"] = joints["state_kept"], None
        for key in "state_names", "state_range", "state_start":
            joints[key] = joints[key] and [joints[key][place] for place in np.argsort(kept)]
        joints["targets"] = joints["targets"] and [n if n is None else kept[n] for n in joints["targets"]]
        joints["start_orientations"] = joints["start_orientations"] and [
            each | {"dimensions": [kept[n] for n in each["dimensions"]]}
            for each in joints["start_orientations"]
        ]
    return joints


def milliseconds_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)
