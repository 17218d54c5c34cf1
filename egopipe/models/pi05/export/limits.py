"""Lists the settings that openpi and LeRobot cannot represent, so that a user sees all of them at once."""

from egopipe.actions.space import CONVENTIONS
from egopipe.config.actions import ActionSettings
from egopipe.config.models import EXPORT_FORMATS
from egopipe.models.pi05.settings import PUBLISHED_TOKENIZER, Pi05Settings


def nonstandard_settings(settings: Pi05Settings) -> list[str]:
    """List how a model differs from the published one, which is all that the stock loaders build."""
    reasons = []
    if settings.size != "base":
        reasons.append(f"model.size is {settings.size}, not base")
    if settings.tokenizer_source() is None:
        reasons.append(f"its tokenizer is bytes, not that of {PUBLISHED_TOKENIZER}")
    return reasons


def unsupported_settings(
    target: str, settings: Pi05Settings, actions: ActionSettings, per_step: bool
) -> list[str]:
    """List the reasons against an export that the config shows before any training."""
    reasons, convention = [], CONVENTIONS[actions.convention]
    if per_step:
        reasons.append(
            f"Its statistics differ from step to step, and {EXPORT_FORMATS[target]} keeps one set for the "
            "whole chunk. Train with stats.per_step: false."
        )
    if settings.standardize_images:
        reasons.append(
            f"model.standardize_images is true, and {EXPORT_FORMATS[target]} scales frames to [-1, 1]. "
            "Serve it with `egopipe serve`."
        )
    if convention.has_poses:
        reasons.append(
            f"actions.convention is {actions.convention}, and {EXPORT_FORMATS[target]} has no step that "
            "changes a pose's frame of reference. Serve it with `egopipe serve`."
        )
    if target == "lerobot" and convention.uses_pi_joints:
        reasons.append(
            "actions.convention is aloha, and LeRobot has no step for its gripper formula. Export it for "
            "openpi, or train with the convention none."
        )
    if target == "lerobot" and not settings.state_in_prompt:
        reasons.append(
            "model.state_in_prompt is false, and LeRobot always writes the state there. Export it for openpi."
        )
    return reasons
