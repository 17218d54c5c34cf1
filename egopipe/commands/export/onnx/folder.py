"""Write an ONNX export's folder: the checked graph, and `policy.json`, which describes it."""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base.errors import InputError
from egopipe.base.files import write_json
from egopipe.base.hashes import sha256_of
from egopipe.config.actions import ActionSettings
from egopipe.config.models import ModelSettings

if TYPE_CHECKING:
    from egopipe.policy import Policy
    from egopipe.policy.model_file import TrainedModel

GRAPH, POSES, DESCRIPTION = "policy.onnx", "poses.onnx", "policy.json"


def require_onnx(what: object, model: ModelSettings) -> None:
    """Raise unless the model can be traced, and the packages that do so are installed."""
    if not model.capabilities.exports_onnx:
        raise InputError(
            f"Cannot export {what} as ONNX, which takes compact, HPT and ACT, and not {model.label}. Train "
            "one of those, or run it with `egopipe serve`."
        )
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("--format onnx needs onnxscript and onnxruntime. Run `pip install 'egopipe[onnx]'`.")


def refuse_kinematics(what: object, actions: ActionSettings) -> None:
    """Raise for a robot whose joints come from an iterative solver, which a graph does not hold."""
    if actions.urdf:
        raise InputError(
            f"Cannot export {what} as ONNX, which has no step for the inverse kinematics of actions.urdf. "
            "Run it with `egopipe serve`, or export it with --format lerobot-plugin."
        )


def write_onnx_folder(trained: "TrainedModel", folder: Path) -> list[str]:
    """Trace the policy, check it against `infer`, and write it. Returns notes for the user."""
    from egopipe.commands.export.onnx import checking, graph
    from egopipe.policy.inference import policy_of

    policy = policy_of(trained, "cpu", seed=0)
    feed, file = checking.random_feed(policy), trained.file
    graphs = {GRAPH: graph.policy_graph(policy, feed, file)}
    difference = checking.check_policy_graph(graphs[GRAPH], policy, feed, file)
    if policy.guard.poses:
        feed = checking.random_poses(policy)
        graphs[POSES] = graph.poses_graph(policy, feed, file)
        checking.check_poses_graph(graphs[POSES], policy, feed, file)
    for name, each in graphs.items():
        (folder / name).write_bytes(each.SerializeToString())
    digests = {name: sha256_of(folder / name) for name in graphs}
    write_json(folder / DESCRIPTION, _description(trained, policy) | {"sha256": digests})
    return [
        f"Its actions differ from `infer`'s by {difference:.1g} of their range.",
        *_limits(trained, policy),
    ]


def _description(trained: "TrainedModel", policy: "Policy") -> dict[str, Any]:
    """Return the server's metadata, with the graph's inputs and what the client's guards need."""
    from egopipe.commands.export.onnx.graph import inputs_of, prompts_of
    from egopipe.commands.serve.responder import Responder

    guard, inputs = policy.guard, inputs_of(policy)
    heeds_prompt = "task" in inputs or _reads_words(trained)
    return {
        "inputs": {name: {"type": kind, "shape": shape} for name, (kind, shape) in inputs.items()},
        "tasks": prompts_of(policy) if heeds_prompt else None,
        **Responder(trained, policy).metadata,
        "chunkings": ["plain"],
        "max_delay": None,
        "checks": {"expected": asdict(guard.expected), **guard.ranges, "poses": guard.poses is not None},
    }


def _reads_words(trained: "TrainedModel") -> bool:
    capabilities = trained.content.settings.model.capabilities
    return capabilities.reads_prompt and not capabilities.prompt_is_label


def _limits(trained: "TrainedModel", policy: "Policy") -> list[str]:
    """Say what this model can do when it is served, and its graph cannot."""
    absent = [name for name in policy.cameras if name in policy.robot.sometimes_absent]
    limits = {
        f"needs {', '.join(absent)} in every observation": absent,
        "has no real-time chunking": policy.max_delay,
        "knows only the prompts of its training": _reads_words(trained),
    }
    return [f"Unlike `egopipe serve`, the export {what}." for what, applies in limits.items() if applies]
