"""How release 0.1, which had no camera roles, treated cameras. Its models and fingerprints depend on it."""

from collections.abc import Sequence

from egopipe.config.cameras import Cameras, Role, guessed_role
from egopipe.config.models import ModelSettings
from egopipe.config.runs import RunConfig


def implied_roles(model: ModelSettings, cameras: Sequence[str]) -> dict[str, Role]:
    """Return the roles under which `model` connects these cameras as release 0.1 did."""
    roles = {camera: guessed_role(camera) for camera in cameras}
    if model.name == "hpt" and dict(model)["shared_cameras"] is None:
        # Its shared encoder took the first camera without "wrist" in its name, even one called "hand".
        for camera in [camera for camera in cameras if "wrist" not in camera][:1]:
            roles[camera] = "scene"
    return roles


def roles_to_hash(run: RunConfig, datasets: Sequence[Cameras]) -> list[dict[str, Role] | None]:
    """Return each dataset's camera roles for the run's fingerprint.

    The entry is None where release 0.1 would have trained the same model, which keeps its runs current.
    """
    augment = run.augment
    moves_images = augment.enabled and (augment.crops or augment.rotation > 0 or augment.shift > 0)

    def is_as_before(camera: str, role: Role) -> bool:
        if role != guessed_role(camera):
            return False
        moved_before = not any(part in camera for part in augment.colour_only)
        return not moves_images or augment.may_move(camera, role) == moved_before

    as_before = [Cameras(each.names, implied_roles(run.model, each.names)) for each in datasets]
    places_now, places_before = run.model.camera_places(datasets), run.model.camera_places(as_before)
    hashed: list[dict[str, Role] | None] = []
    for cameras, now, before in zip(datasets, places_now, places_before, strict=True):
        roles = {camera: cameras.role(camera) for camera in now or cameras.names}
        same_places = list(now.items()) == list(before.items())
        is_unchanged = same_places and all(is_as_before(camera, roles[camera]) for camera in now)
        hashed.append(None if is_unchanged else roles)
    return hashed
