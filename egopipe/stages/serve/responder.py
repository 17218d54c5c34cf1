"""From a client's message to the reply, with no knowledge of sockets."""

import os
import time
import traceback
from typing import Any

import numpy as np

from egopipe import __version__
from egopipe.base.errors import EgopipeError
from egopipe.images import turned_size
from egopipe.policy import Policy
from egopipe.policy.model_file import TrainedModel
from egopipe.policy.observations import AS_STORED
from egopipe.stages.serve.messages import unpack

METADATA_FORMAT_VERSION = 1
_MOST_PROMPTS_WARMED = 200
_LONGEST_ERROR = 1000  # an error may quote the client


class Responder:
    """Answers each message by itself. A client sends its own past, so no two clients' frames can mix."""

    def __init__(self, trained: TrainedModel, policy: Policy) -> None:
        self._policy = policy
        robot = policy.robot
        self.metadata = {
            "format_version": METADATA_FORMAT_VERSION,
            "egopipe": __version__,
            "model": trained.content.settings.model.name,
            "dataset": robot.name,
            "generated_data": robot.generated,
            "ema": trained.ema,
            "cameras": {
                name: turned_size(*robot.cameras[name], robot.view(name)[0]) for name in policy.cameras
            },
            "state_dim": robot.state_dim,
            "action_dim": robot.action_dim,
            "horizon": robot.actions.horizon,
            "fps": robot.fps,
            "history": policy.history,
            "camera_roles": {name: robot.role(name) for name in policy.cameras},
            "noise_shape": policy.noise_shape,
            "default_prompt": policy.default_prompt,
        }

    def warm_up(self) -> None:
        """Pay for lazy imports, allocations and kernel choices now. The seeded noise is left unused."""
        policy, robot = self._policy, self._policy.robot
        observation = {
            "state": np.ones(robot.state_dim),  # not zeros, which are no valid pose
            "images": {
                name: np.zeros((2 * height, 2 * width, 3), np.uint8)
                for name, (height, width) in robot.cameras.items()
            },
            AS_STORED: True,
        }
        prompts = robot.tasks if policy.default_prompt is None else [policy.default_prompt]
        # On a GPU each length of prompt has a graph of its own.
        for prompt in prompts[: _MOST_PROMPTS_WARMED if policy.device.type == "cuda" else 1]:
            noise = np.zeros(policy.noise_shape, np.float32)
            policy.infer(policy.with_past([observation | {"prompt": prompt}]), noise)

    def respond(self, message: bytes | str) -> dict[str, Any] | str:
        """The reply, or the text of an error. Nothing that a client sends makes this raise."""
        try:
            return self._infer(unpack(message))
        except EgopipeError as error:
            return str(error)[:_LONGEST_ERROR]
        except Exception as error:
            if os.environ.get("EGOPIPE_DEBUG") == "1":
                traceback.print_exc()
            return f"Inference failed with {type(error).__name__}: {error}"[:_LONGEST_ERROR]

    def _infer(self, observation: Any) -> dict[str, Any]:
        noise = observation.pop("noise", None) if isinstance(observation, dict) else None
        started = time.perf_counter()
        result = self._policy.infer(observation, noise)
        return {**result, "policy_timing": {"infer_ms": milliseconds_since(started)}}


def milliseconds_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)
