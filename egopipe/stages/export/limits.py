"""What openpi and LeRobot cannot represent. Each check returns its reasons, so that a user sees them all."""

from collections.abc import Sequence

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.runs import ModelSettings
from egopipe.models.pi05.settings import PUBLISHED_TOKENIZER, Pi05Settings

NAMES = {"openpi": "openpi", "lerobot": "LeRobot"}


def pi05_settings(settings: ModelSettings, what: object) -> Pi05Settings:
    if not isinstance(settings, Pi05Settings):
        raise InputError(
            f"Cannot export {what}: it is an {settings.name} model, which neither openpi nor LeRobot has. "
            "Run it with `egopipe serve`, which openpi's client can call."
        )
    return settings


def nonstandard_settings(settings: Pi05Settings) -> list[str]:
    """Where a model is not the published one, which is all that the stock loaders build."""
    reasons = []
    if settings.size != "base":
        reasons.append(f"model.size is {settings.size}, not base")
    if settings.tokenizer_source() is None:
        reasons.append(f"its tokenizer is bytes, not that of {PUBLISHED_TOKENIZER}")
    return reasons


def unsupported_settings(
    target: str, settings: Pi05Settings, actions: ActionSettings, per_step: bool
) -> list[str]:
    """The reasons that a config shows, before any training."""
    reasons = []
    if per_step:
        reasons.append(
            f"Its statistics differ from step to step, and {NAMES[target]} keeps one set for the whole "
            "chunk. Train with stats.per_step: false."
        )
    if actions.convention == "egocentric":
        reasons.append(f"Its actions are egocentric, and {NAMES[target]} has no step for the head's frame.")
    if target == "lerobot" and actions.convention == "aloha":
        reasons.append(
            "actions.convention is aloha, and LeRobot has no step for its gripper formula. Export it for "
            "openpi, or train with the convention none."
        )
    if target == "lerobot" and not settings.state_in_prompt:
        reasons.append(
            "model.state_in_prompt is false, and LeRobot always writes the state there. Export it for openpi."
        )
    return reasons


def refuse(what: object, target: str, unsupported: Sequence[str], nonstandard: Sequence[str]) -> None:
    """Raise if there is any reason to."""
    reasons = list(unsupported)
    if nonstandard:
        reasons.append(
            f"Stock {NAMES[target]} builds only the published model, and here {' and '.join(nonstandard)}. "
            "--nonstandard writes the folder all the same, for egopipe's model.weights or a patched loader."
        )
    if reasons:
        listed = "".join(f"\n- {reason}" for reason in reasons)
        raise InputError(
            f"Cannot export {what} for {NAMES[target]}:{listed}\n`egopipe serve` runs any model as it is."
        )
