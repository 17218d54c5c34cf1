"""`egopipe export`: check that a model fits a format, and write its folder."""

import pkgutil
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.files import write_text
from egopipe.base.hashes import FileDigests, fingerprint, sha256_of
from egopipe.base.hub import model_address
from egopipe.commands.export.destination import earlier_export, publish
from egopipe.commands.export.onnx import ONNX_FORMAT
from egopipe.commands.export.onnx.folder import refuse_kinematics, require_onnx, write_onnx_folder
from egopipe.config.loading import LoadedConfig
from egopipe.config.models import EXPORT_FORMATS, PLUGIN_FORMAT, ModelSettings, model_code
from egopipe.config.people import body_names
from egopipe.layout import MODEL
from egopipe.models.downloads import model_path
from egopipe.plan.dag import Dag
from egopipe.stages.train.leaks import write_episodes
from egopipe.stages.train.step import train

if TYPE_CHECKING:
    from egopipe.commands.export.upload import Repository
    from egopipe.policy.model_file import ModelFile, TrainedModel
    from egopipe.policy.robot import Robot

OWN_FORMAT = "egopipe"
# What `serve` does to each observation, by its key in `InputTransform`. Other libraries have no such steps.
_EDITS = {
    "names": "renames cameras (rename_cameras)",
    "views": "turns or flips cameras (turn_cameras, flip_cameras)",
    "crops": "crops frames (images.crop)",
    "state_kept": "reorders or selects the state's dimensions (state)",
}

Writer = Callable[[Path], list[str]]  # fills a folder, and returns notes for the user


@dataclass(frozen=True)
class Request:
    target: str
    out: Path  # a folder, or an address on the hub
    robot: str | None
    ema: bool | None
    nonstandard: bool
    public: bool = False

    def __post_init__(self) -> None:
        address = model_address(self.out)
        if address and address.revision:
            raise InputError(f"An export goes to the main branch, so leave @{address.revision} out of --out.")
        if self.public and not address:
            raise InputError("--public applies to an upload, as with --out hf://owner/name.")
        if self.target in (PLUGIN_FORMAT, ONNX_FORMAT) and self.nonstandard:
            raise InputError(f"--format {self.target} takes any size of model, so leave out --nonstandard.")
        if self.target == OWN_FORMAT and (self.robot or self.ema is not None or self.nonstandard):
            raise InputError(
                "--robot, --ema and --nonstandard apply to --format openpi or lerobot. egopipe's own format "
                "is the whole model file, and `serve` or `load_policy` chooses."
            )

    @cached_property
    def repository(self) -> "Repository | None":
        """Check the destination, and return its hub repository, or None if it is a local folder."""
        if not (address := model_address(self.out)):
            earlier_export(self.out)
            return None
        from egopipe.commands.export.upload import Repository

        return Repository(address.repository, self.public)


def export_run(dag: Dag, run: str, request: Request) -> None:
    """Train the run if needed, and export its model. The format and destination are checked first."""
    if request.target != OWN_FORMAT:
        _refuse_before_training(dag.loaded, run, request)
    _ = request.repository
    train(dag, run)
    export_file(dag.step("train", run).output(MODEL), request)


def export_file(checkpoint: Path, request: Request) -> None:
    """Export a model file to a folder, or upload it to the hub."""
    if not model_address(request.out):  # a repository is made only for a model that fits
        earlier_export(request.out)
    from egopipe.commands.export.card import CARD, model_card

    file, target = model_path(checkpoint), request.target
    ways = {OWN_FORMAT: _as_it_is, PLUGIN_FORMAT: _for_the_plugin, ONNX_FORMAT: _traced}
    model, facts, write_model = ways.get(target, _converted)(file, request)
    origin = {"format": target, "checkpoint_sha256": sha256_of(file), **facts}
    if target in (OWN_FORMAT, PLUGIN_FORMAT):
        origin["local_paths"] = "removed"  # an earlier export that kept them must not pass for this one
    elif code := model_code(model.settings.model.name, FileDigests()):
        origin["model_code"] = fingerprint(code)
    repository = request.repository

    def write(folder: Path) -> list[str]:
        write_text(
            folder / CARD, model_card(model, target, f"hf://{repository.name}" if repository else MODEL)
        )
        return write_model(folder)

    if repository:
        notes, place = repository.publish(origin, write)
    else:
        notes, place = publish(request.out, origin, write), str(request.out)
        # The record keeps the placeholder, since the folder may move.
        folder = shlex.quote(str(request.out.absolute()))
        notes = [note.removesuffix("DIR") + folder if note.endswith("=DIR") else note for note in notes]
    for note in notes:
        console.notice(note)
    name = {**EXPORT_FORMATS, PLUGIN_FORMAT: "the LeRobot plug-in", ONNX_FORMAT: "ONNX"}.get(target, target)
    if facts.get("nonstandard"):
        console.warn(f"Stock {name} cannot run this export, since {' and '.join(facts['nonstandard'])}.")
    print(f"{place} is ready, in {name}'s format.")


def _as_it_is(file: Path, _: Request) -> tuple["ModelFile", dict[str, Any], Writer]:
    """Prepare an export in egopipe's own format. Returns the model, facts to record, and the writer."""
    from egopipe.commands.export.local_paths import write_shared_model
    from egopipe.policy.model_file import read_model_file

    def write(folder: Path) -> list[str]:
        write_shared_model(file, model, folder)
        return []

    model = read_model_file(file)
    return model, {"generated_data": any(robot.generated for robot in model.robots)}, write


def _for_the_plugin(file: Path, request: Request) -> tuple["ModelFile", dict[str, Any], Writer]:
    """Prepare an export for the LeRobot plug-in. Returns the model, facts to record, and the writer."""
    from egopipe.commands.export.plugin_folder import write_plugin_folder
    from egopipe.policy.model_file import open_model

    trained = open_model(file, dataset=request.robot, ema=request.ema)
    console.notice(trained.describe())
    return trained.content, _facts_of(trained), partial(write_plugin_folder, trained)


def _traced(file: Path, request: Request) -> tuple["ModelFile", dict[str, Any], Writer]:
    """Prepare an export as an ONNX graph. Returns the model, facts to record, and the writer."""
    from egopipe.policy.model_file import open_model

    trained = open_model(file, dataset=request.robot, ema=request.ema)
    require_onnx(file, trained.content.settings.model)
    refuse_kinematics(file, trained.robot.actions)
    console.notice(trained.describe())
    return trained.content, _facts_of(trained), partial(write_onnx_folder, trained)


def _converted(file: Path, request: Request) -> tuple["ModelFile", dict[str, Any], Writer]:
    """Prepare an export in another library's format. Returns the model, facts to record, and the writer."""
    from egopipe.policy.model_file import open_model
    from egopipe.stages.train.joint_order import joints_of

    trained = open_model(file, dataset=request.robot, ema=request.ema)
    settings = trained.content.settings.model
    _require_format(file, settings, request.target)
    export = pkgutil.resolve_name(settings.exporters[request.target].factory)(trained.model(), trained.robot)
    nonstandard = export.nonstandard()
    unsupported = [*export.unsupported(), *_only_egopipe_knows(trained.robot)]
    if request.target == "openpi":  # an export for LeRobot has a step that shrinks frames to the stored size
        unsupported += _sharper_frames(trained, export.slots.values(), export.model.image_size)
    _refuse(file, request, [*unsupported, *_lost_edits(trained.robot, request.target)], nonstandard)
    console.notice(trained.describe())
    facts = _facts_of(trained) | {"nonstandard": nonstandard}
    if (settings.name, request.target) == ("pi05", "lerobot"):
        facts["frames"] = "antialiased"  # an earlier export without that step must not pass for this one

    def write(folder: Path) -> list[str]:
        write_episodes(trained.content.provenance, joints_of(trained.robot), folder)
        return export.write(folder)

    return trained.content, facts, write


def _facts_of(trained: "TrainedModel") -> dict[str, Any]:
    return {"dataset": trained.robot.name, "generated_data": trained.robot.generated, "ema": trained.ema}


def _only_egopipe_knows(robot: "Robot") -> list[str]:
    """List the settings for which the other libraries have no step."""
    actions = robot.actions
    used = {
        "Its delta subtracts other dimensions of the state than the action's own": actions.delta_from,
        "train.state hides the state from it": robot.hides_state,
        "Its model takes the joints in the order of its start, not the dataset's": robot.joint_order,
        "actions.wrap is set": actions.wrap,
        "actions.gripper_range is set": actions.gripper_range,
        "It has Mobile ALOHA's base under `convention: aloha`": actions.convention == "aloha"
        and max(robot.state_dim, robot.action_dim) > 14,
    }
    return [f"{what}, and only egopipe has a step for that." for what, is_used in used.items() if is_used]


def _sharper_frames(trained: "TrainedModel", cameras: Iterable[str], side: int) -> list[str]:
    """Give the reason against an export if `convert` shrank the frames below the model's image size."""
    robot = trained.robot
    dataset = trained.content.provenance.get("datasets", {}).get(robot.name, {})
    size = dataset.get("settings", {}).get("images", {}).get("size")
    shrunk = set(cameras) - set(dataset.get("full_size_cameras", ()))
    if not any(max(robot.cameras[camera]) == size < side for camera in shrunk):
        return []
    return [
        f"It trained on frames stored at {size} pixels, and openpi would give it sharper ones, at {side}. "
        f"Set datasets.{robot.name}.images.size to {side} and train again, or use --format {PLUGIN_FORMAT}."
    ]


def _lost_edits(robot: "Robot", target: str) -> list[str]:
    """List the dataset's edits without which the export would act differently from `serve`."""
    intake: dict[str, Any] = dict(robot.intake or {})
    if target == "lerobot" and intake.get("state_width") != robot.state_dim:
        intake.pop("state_kept", None)  # LeRobot refuses a state of another width, so it gets the right one
    return [_without_a_step(edit) for edit in _EDITS if intake.get(edit)]


def _without_a_step(edit: str) -> str:
    return (
        f"Its dataset {_EDITS[edit]}, and the export would take observations without that edit. Export it "
        f"with --format {PLUGIN_FORMAT}, or train without the edit."
    )


def _refuse_before_training(loaded: LoadedConfig, run: str, request: Request) -> None:
    """Raise if the config already rules out the export, so that no training is wasted on it."""
    settings, what = loaded.config.run(run), f"run {run}"
    _require_format(what, settings.model, request.target)
    datasets = body_names(settings, loaded.config.datasets)
    if request.robot is None and len(datasets) > 1:
        raise InputError(f"Run {run} has several datasets: {', '.join(datasets)}. Choose one with --robot.")
    if request.robot is not None and request.robot not in datasets:
        raise InputError(f"Run {run} has no dataset {request.robot!r}. {suggest(request.robot, datasets)}")
    if request.ema and not settings.train.ema:
        raise InputError(f"Run {run} keeps no moving average, since train.ema is null. Leave out --ema.")
    name = request.robot or datasets[0]
    dataset = loaded.config.dataset(name)
    if request.target == ONNX_FORMAT:
        refuse_kinematics(what, dataset.actions)
    if request.target in (PLUGIN_FORMAT, ONNX_FORMAT):
        return
    per_step = dataset.stats.per_step and settings.statistics_file(name) is None
    unsupported, nonstandard = settings.model.exporters[request.target].limits(dataset.actions, per_step)
    edits = {
        "names": dataset.rename_cameras,
        "views": any((dataset.turn_cameras or {}).values()) or dataset.flip_cameras,
        "crops": dataset.images.crop,
    }
    lost = [_without_a_step(edit) for edit, is_used in edits.items() if is_used]
    _refuse(what, request, [*unsupported, *lost], nonstandard)


def _require_format(what: object, model: ModelSettings, target: str) -> None:
    if target == ONNX_FORMAT:
        require_onnx(what, model)
    elif target not in (*model.exporters, PLUGIN_FORMAT):
        other = f"Export it with --format {(*model.exporters, PLUGIN_FORMAT)[0]}, or run"
        raise InputError(
            f"Cannot export {what}: {EXPORT_FORMATS[target]} has no {model.name} model. {other} it with "
            "`egopipe serve`, which openpi's client can call."
        )


def _refuse(what: object, request: Request, unsupported: list[str], nonstandard: list[str]) -> None:
    """Raise an error that lists every reason against the export, if there is any."""
    reasons, name = list(unsupported), EXPORT_FORMATS[request.target]
    if nonstandard and not request.nonstandard:
        reasons.append(
            f"Stock {name} builds only the published model, and here {' and '.join(nonstandard)}. "
            "--nonstandard writes the folder all the same, for egopipe's model.weights or a patched loader."
        )
    if reasons:
        listed = "".join(f"\n- {reason}" for reason in reasons)
        raise InputError(
            f"Cannot export {what} for {name}:{listed}\n`egopipe serve` runs any model as it is."
        )
