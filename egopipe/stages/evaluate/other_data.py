"""Check whether a trained model fits another dataset, and find the episodes that it has seen."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import DatasetConfig, RecordingSettings
from egopipe.config.extrinsics import matrices_of
from egopipe.data.checks.finding import Finding, refuse
from egopipe.data.checks.poses import are_two_rigs
from egopipe.data.store import Store, StoredEpisode
from egopipe.plan.dag import Dag
from egopipe.policy.model_file import TrainedModel
from egopipe.policy.robot import Robot
from egopipe.stages.convert.split import split_of
from egopipe.stages.train.leaks import can_tell, refuse_unless_it_can_tell, seen_by
from egopipe.training.credit import worth_scoring
from egopipe.training.datasets import TrainingSet

_SAME = 0.02  # rates and aspect ratios that are this close differ by rounding


def as_test_set(
    trained: TrainedModel, cameras: Sequence[str], dag: Dag, name: str, store: Store
) -> tuple[TrainingSet, dict[str, Any]]:
    """Hold out the episodes that the model has not seen. Also return the result's keys about the others."""
    refuse_a_misfit(trained, cameras, name, dag.config.dataset(name), store)
    refuse_unless_it_can_tell(dag, trained.file, trained.content.provenance, name)
    ids = [episode.id for episode in store.episodes]
    seen, _ = seen_episodes(trained, dag, name)
    if len(seen) == len(ids):
        raise InputError(
            f"{trained.file} trained on every episode of {name}, or on a copy of it, so there is nothing to "
            "score it on. Name a dataset with other recordings, or train with a `holdout` above 0."
        )
    scored = episodes_to_score(dag, name, store, seen)
    if not scored:
        raise InputError(
            f"The episodes of {name} that the model has not seen are attempts, and resembling those is no "
            "merit. Name a dataset with other demonstrations."
        )
    warnings = []
    if seen:
        warnings.append(
            f"The model trained on {len(seen)} of the {len(ids)} episodes of {name}, which are left out: "
            f"{some(seen)}."
        )
    warnings += bias_warnings(scored)
    facts = {"episodes_are": "unseen", "trained_on": seen, "warning": " ".join(warnings) or None}
    return TrainingSet(store, trained.robot, 1, set(seen or ids), {each.id for each in scored}), facts


def episodes_to_score(dag: Dag, name: str, store: Store, seen: Collection[str]) -> list[StoredEpisode]:
    """Return the episodes that are worth imitating and are not `seen`, with one of each group of twins."""
    unseen = [each for each in worth_scoring(store.episodes) if each.id not in seen]
    repeats = split_of(dag, name).repeats([each.id for each in unseen])
    return [each for each in unseen if each.id not in repeats]


def bias_warnings(scored: Sequence[StoredEpisode]) -> list[str]:
    """Return a warning if a policy, and no person, made any of the episodes that are scored."""
    if any(each.is_attempt and not each.interventions.any() for each in scored):
        return ["These episodes are a policy's own, which favours the models that resemble it."]
    return []


def refuse_a_misfit(
    trained: TrainedModel, cameras: Sequence[str], name: str, settings: DatasetConfig, store: Store
) -> None:
    """Raise if a model cannot take a dataset, or if an unaccepted difference would bias its score."""
    require_the_same_robot(trained, cameras, name, store)
    biases = _biases(trained.robot, cameras, name, settings, store)
    refuse(biases, settings.accept, name, f"{name} differs from the model's data, which can raise the error:")


def require_the_same_robot(trained: TrainedModel, cameras: Sequence[str], name: str, store: Store) -> None:
    """Raise if a dataset's joints, cameras or rate are not the model's."""
    if misfits := list(_misfits(trained.robot, cameras, store)):
        listed = "".join(f"\n- {misfit}" for misfit in misfits)
        raise InputError(f"{trained.file} does not fit the dataset {name}:{listed}")


def turned_otherwise(robot: Robot, cameras: Sequence[str], edits: Mapping[str, Any]) -> list[str]:
    """Return the cameras that a store's settings rotate or flip differently from the policy."""
    settings = RecordingSettings(**{key: edits[key] for key in edits if key.endswith("_cameras")})
    recorded = {new: old for old, new in (settings.rename_cameras or {}).items()}
    return [
        each for each in cameras if settings.camera_view(recorded.get(each, each))[1:] != robot.view(each)
    ]


def seen_episodes(trained: TrainedModel, dag: Dag, name: str) -> tuple[list[str], bool]:
    """Return the episodes of a dataset that the model has seen, and whether its file can tell for sure."""
    provenance, signatures = trained.content.provenance, split_of(dag, name).signatures
    seen = seen_by(provenance, name, signatures)
    return [episode for episode in signatures if episode in seen], can_tell(provenance, name)


def _biases(
    robot: Robot, cameras: Sequence[str], name: str, settings: DatasetConfig, store: Store
) -> Iterator[Finding]:
    for camera, size in store.frame_sizes().items():
        if camera in cameras and max(size) < (side := max(robot.cameras[camera])):
            yield Finding(
                f"It stores {camera} with a longest side of {max(size)}, and the model's own dataset with "
                f"{side}. Set datasets.{name}.images.size to {side}.",
                kind="small_frames",
                subject=camera,
            )
    for camera in turned_otherwise(robot, cameras, store.manifest.about.get("settings", {})):
        yield Finding(
            f"The model's dataset turns or flips {camera} otherwise. If it is the same camera, give both the "
            "same `turn_cameras` and `flip_cameras`.",
            kind="turned_camera",
            subject=camera,
        )
    marks = store.manifest.about.get("marks", {}).values()
    rigs = [matrices_of(settings.actions.extrinsics), *(each.get("extrinsics", {}) for each in marks)]
    if any(are_two_rigs(matrices_of(robot.actions.extrinsics), rig) for rig in rigs):
        yield Finding(
            "It has other extrinsics than the model, which keeps its own, and so would get poses that are "
            "not as this camera sees them. Name recordings of the model's rig.",
            kind="wrong_convention",
            subject="another rig",
        )


def _misfits(robot: Robot, cameras: Sequence[str], store: Store) -> Iterator[str]:
    """Describe each way in which a store does not fit a robot."""
    manifest = store.manifest
    for what, width, names, own_width, own_names in (
        ("state", robot.state_dim, robot.state_names, store.state_dim or 0, manifest.state_names),
        ("action", robot.action_dim, robot.action_names, store.action_dim, manifest.action_names),
    ):
        if width != own_width:
            yield (
                f"The model's {what} has {width} dimensions, and the dataset's {own_width}. Choose the "
                f"dataset's `{what}` columns."
            )
        elif width and names and own_names and list(names) != list(own_names):
            pairs = [
                f"{ours} is {theirs}" for ours, theirs in zip(names, own_names, strict=True) if ours != theirs
            ]
            how = "are in another order" if sorted(names) == sorted(own_names) else "have other names"
            yield (
                f"The joints of the {what} {how}: in the dataset, the model's {some(pairs)}. Choose and "
                f"order them by name or with slices in the dataset's `{what}`."
            )
    sizes = store.frame_sizes()
    for camera in cameras:
        if camera not in sizes:
            if camera not in robot.sometimes_absent:
                yield (
                    f"The model reads the camera {camera}, and the dataset has {', '.join(sizes) or 'none'}."
                )
            continue
        (height, width), (own_height, own_width) = robot.cameras[camera], sizes[camera]
        crop, own_crop = robot.crop(camera), manifest.about.get("crops", {}).get(camera)
        edges, own_edges = (list(each["edges"]) if each else [0, 0, 1, 1] for each in (crop, own_crop))
        if edges != own_edges:
            yield (
                f"The model sees the crop {edges} of {camera}, and the dataset stores {own_edges}. Give the "
                "dataset the model's `images.crop`."
            )
        elif abs(width * own_height / (height * own_width) - 1) > max(_SAME, 1 / min(height, width)):
            yield (
                f"The model's {camera} is {height} high and {width} wide, and the dataset's has another "
                f"shape, {own_height} by {own_width}."
            )
    if other := next((each.fps for each in store.episodes if abs(each.fps / robot.fps - 1) > _SAME), None):
        yield f"The model acts {robot.fps:g} times a second, and the dataset has {other:g} frames a second."
