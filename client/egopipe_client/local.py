"""Run a folder from `egopipe export --format onnx` on this machine, with the guards of a served model."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from egopipe_client.errors import ClientError, Refused
from egopipe_client.guards import suggest
from egopipe_client.guards.guard import FrozenCameraDetector, Guard
from egopipe_client.guards.observation import Camera, CheckedObservation, Expected, check, checked_noise
from egopipe_client.observations import Scaler

_FORMAT_VERSION = 1
_REMEDY = "Name a whole folder that `egopipe export --format onnx` wrote, or copy it again."
_SERVE = "`egopipe serve` can do without."


class LocalPolicy:
    """An exported policy that checks each observation, and warns, as `egopipe serve` does.

    `Client` runs one if it is given a folder in place of an address. `metadata` holds `policy.json`.

    Args:
        folder: The export's folder.
        seed: Decides the sampling noise, as in `load_policy`.
    """

    def __init__(self, folder: str | os.PathLike[str], seed: int = 0) -> None:
        folder = Path(folder).expanduser()
        folder = folder.parent if folder.name in ("policy.onnx", "policy.json") else folder
        self.metadata = _description(folder / "policy.json")
        try:
            checks, files = self.metadata["checks"], self.metadata["sha256"]
            cameras = {name: Camera(**camera) for name, camera in checks["expected"]["cameras"].items()}
            self._expected = Expected(**checks["expected"] | {"cameras": cameras})
            self._graph = _session(folder / "policy.onnx", files["policy.onnx"])
            poses = _Poses(_session(folder / "poses.onnx", files["poses.onnx"])) if checks["poses"] else None
            self._guard = Guard(self._expected, checks["state"], checks["actions"], poses)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ClientError(f"{folder / 'policy.json'} is damaged ({error!r}). {_REMEDY}") from None
        self._frozen = FrozenCameraDetector(self._guard)
        self._noise, self._scale = np.random.default_rng(seed), Scaler()

    def infer(self, observation: Mapping[str, Any], noise: np.ndarray | None = None) -> dict[str, Any]:
        """Predict one chunk. The arguments and the result are those of egopipe's `Policy.infer`."""
        checked = check(observation, self._expected, self.metadata["default_prompt"], self._whole)
        ((actions,),) = self._graph.run(["actions"], self._feed(checked, noise))
        if not np.isfinite(actions).all():
            raise Refused(
                "The model gave actions that are not finite, so none are returned. Check that the state is "
                "in the units of the recordings, and that no pose in it marks lost tracking."
            )
        seen = {name: self._as_seen(name, frames) for name, frames in checked.frames.items()}
        warnings = self._guard.warnings(replace(checked, frames=seen), actions)
        return {"actions": actions, "warnings": [*warnings, *self._frozen.warnings(observation)]}

    def _whole(self, camera: str, frame: np.ndarray) -> np.ndarray:
        return self._scale(frame, *self._expected.cameras[camera].whole)

    def _as_seen(self, name: str, frames: np.ndarray) -> np.ndarray:
        """Return what the model gets to see of a camera's latest frame, where the guard looks for light."""
        camera, has_past = self._expected.cameras[name], self._expected.history is not None
        if not camera.box:
            return frames
        left, top, right, bottom = camera.box
        seen = self._scale((frames[-1] if has_past else frames)[top:bottom, left:right], *camera.stored)
        return seen[None] if has_past else seen

    def _feed(self, checked: CheckedObservation, noise: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return the graph's inputs, as a batch of one."""
        expected, shape, tasks = self._expected, self.metadata["noise_shape"], self.metadata["tasks"]
        if absent := [name for name in expected.cameras if name not in checked.frames]:
            raise Refused(f"The observation lacks the camera {absent[0]!r}, which an export needs. {_SERVE}")
        values = {f"images.{name}": frames for name, frames in checked.frames.items()}
        values["state"] = checked.state
        if expected.state_width == expected.state_dim:  # the graph reorders it by itself
            values["state"] = checked.state[..., np.argsort(expected.state_kept)]
        if tasks is not None:
            prompt = checked.prompt if checked.prompt in tasks else checked.prompt.strip()
            if prompt not in tasks:
                raise Refused(f"An export knows only the prompts of its training. {suggest(prompt, tasks)}")
            values["task"] = np.array(tasks.index(prompt), np.int64)
        if noise is None:
            values["noise"] = self._noise.standard_normal(shape, np.float32)
        else:
            values["noise"] = checked_noise([noise], 1, shape)[0]
        if expected.history is not None and len(expected.history) == 1:  # the graph has no axis for one frame
            values = {name: each if name in ("noise", "task") else each[0] for name, each in values.items()}
        return {name: values[name][None] for name in self.metadata["inputs"]}


class LocalLink:
    """Stands in for the client's `Link` to a server."""

    is_open = True

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.url, self._policy = os.fspath(folder), LocalPolicy(folder)

    def open(self) -> dict[str, Any]:
        return self._policy.metadata

    def ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        # The client itself acts on `on_warning`, and plays no chunk that it must stop at.
        return self._policy.infer({key: each for key, each in request.items() if key != "on_warning"})

    def close(self) -> None:
        return


class _Poses:
    """The guard's `Poses`, from the graph that the export traced from egopipe's geometry."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._ones = {each.name: np.ones(each.shape, np.float32) for each in graph.get_inputs()}

    def values(self, state: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        feed = self._ones | {"state": state, "actions": actions}
        return tuple(self._graph.run(["state_values", "action_values"], feed))

    def distance(self, state: np.ndarray, other: np.ndarray) -> np.ndarray:
        return self._graph.run(["distance"], self._ones | {"state": state[None], "other": other})[0]


def is_folder(address: str | os.PathLike[str]) -> bool:
    """Return whether the client was given a path, and not a server's address such as `host:8000`."""
    text = os.fspath(address)
    is_like_a_path = ":" not in text and ("/" in text or Path(text).exists())
    return isinstance(address, os.PathLike) or text.startswith(("/", ".", "~")) or is_like_a_path


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise ClientError(f"Cannot read {file}: {error.strerror}. {_REMEDY}") from None


def _description(file: Path) -> dict[str, Any]:
    try:
        description = json.loads(_read(file))
        is_newer = description["format_version"] > _FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise ClientError(f"{file} is damaged ({error!r:.200}). {_REMEDY}") from None
    if is_newer:
        raise ClientError(f"{file} is from a newer egopipe. Upgrade the client.")
    return description


def _session(file: Path, sha256: str) -> Any:
    """Load a graph, unless it differs from the one that the export checked."""
    try:
        import onnxruntime
    except ImportError as error:
        raise ClientError(
            f"An export needs onnxruntime ({error}). Install the client's extra `onnx`."
        ) from None
    if hashlib.sha256(graph := _read(file)).hexdigest() != sha256:
        raise ClientError(f"{file} is damaged, or belongs to another policy.json. {_REMEDY}")
    options = onnxruntime.SessionOptions()
    # By default its threads ignore which cores the process may use, and spin on those that the robot needs.
    options.intra_op_num_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
