"""The `model` section of a run that trains `compact`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from egopipe.base.errors import InputError, suggest
from egopipe.config.base import Count, Integer, NotNegative, Share
from egopipe.config.cameras import Cameras
from egopipe.config.model_contract import Capabilities, Pretrained, Window
from egopipe.models.flow_settings import FlowSettings, NoiseDraws, TimeAlpha

if TYPE_CHECKING:
    from egopipe.models.compact.model import Compact
    from egopipe.models.interface import Embodiment

TASKS_ASSET = "tasks.json"
USUAL_SIDE = 128  # of the frames that it reads
_LEAST_SIDE = 16
TRAIN: dict[str, Any] = {
    "steps": 5000,
    "batch_size": 64,
    "optimizer": "muon",
    "muon_iterations": 2,
    "lr": 6e-3,
    "final_lr_share": 0.0,
    "warmup_steps": 50,
    "betas": (0.9, 0.99),
    "weight_decay": 0.1,
    "ema": None,
    "state": "auto",
}
# The keys that release 0.2 lacked, at the values that give its network.
AS_IN_0_2: dict[str, Any] = {"vision_depth": 1, "steering": False, "loss": "squared"}


class CompactSettings(FlowSettings):
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset(
        {"max_delay", "text_encoder", "entailment_model", "ot_weight"}
    )
    DOCTOR_SETTINGS: ClassVar[dict[str, Any] | None] = {"dropout": 0}

    name: Literal["compact"] = "compact"
    """The model: a small flow-matching policy. Try it first on new recordings."""
    text_encoder: str | None = None
    """A transformers model, by name or folder, such as `sentence-transformers/paraphrase-mpnet-base-v2`.
    With it, a new prompt stands for the training task that is nearest in meaning. It needs the `text`
    extra."""
    entailment_model: str = "cross-encoder/nli-deberta-v3-base"
    """With a `text_encoder`, the transformers model that tells a new prompt's task from its opposite. It is
    loaded when such a prompt first comes. The default reads English."""
    image_size: Annotated[Integer, Field(ge=_LEAST_SIDE, le=1024)] | None = None
    """Side of the square that frames are letterboxed to. Null is their stored size, up to 128."""
    channels: Count = Field(default=48, ge=2, le=1024)
    """Width of each camera's convolutions."""
    vision_depth: Count = Field(default=2, le=64)
    """Residual convolutions in each camera's encoder."""
    steering: bool = True
    """The task modulates those convolutions and the MLP that reads them, which gets each channel's mean
    as well."""
    keypoints: Count = Field(default=32, le=1024)
    """Keypoints that each camera's encoder outputs."""
    width: Count = Field(default=128, le=8192)
    """Width of the two MLPs: one reads the observation, and one turns noise into an action chunk."""
    depth: Count = Field(default=3, le=64)
    """Residual blocks of each MLP."""
    loss: Literal["absolute", "squared"] = "absolute"
    """The error that training minimizes. `absolute` favours the usual action over the mean of all. Without
    a state, with a hidden one or with `actions.relative`, it also weighs a chunk's first steps most, and adds
    a guess at the chunk's course. `squared` is plain flow matching."""
    dropout: Share = 0.0
    """Dropout in the MLP that reads the observation. It reduces overfitting in long runs."""
    input_noise: Annotated[NotNegative, Field(le=1)] = 0.02
    """Standard deviation of the noise that training adds to the keypoints and the normalized state."""
    frames: Count = Field(default=1, le=16)
    """Consecutive frames and states that the model sees. With more it can see motion, but may learn to
    copy its past actions."""
    noise_draws: NoiseDraws = 2
    """Noisy chunks to train on for each observation. The observation is encoded only once."""
    time_alpha: TimeAlpha = 2.0
    """Noise levels are drawn from Beta(this, 1). Higher values train more on very noisy chunks, where the
    model must rely on the observation."""
    shift: Annotated[Integer, Field(ge=0, le=1024)] = 4
    """Training shifts the frames by up to this many pixels, and shifts the keypoints back."""
    temperature: Annotated[NotNegative, Field(le=1)] = 0.6
    """Scale of the noise that sampling starts from. Values below 1 give more typical chunks."""
    ot_weight: NotNegative = 0.0
    """Weight of EgoBridge's optimal-transport loss, which aligns the datasets' features."""

    def _unhashed(self) -> dict[str, Any]:
        """Leave out the keys that are as in release 0.2, so that a run of its network stays current."""
        as_before = [key for key, value in AS_IN_0_2.items() if getattr(self, key) == value]
        return super()._unhashed() | dict.fromkeys(as_before, True)

    def build(self, embodiments: Sequence["Embodiment"], assets: Mapping[str, bytes]) -> "Compact":
        from egopipe.models.compact.model import Compact

        return Compact(self, embodiments, assets)

    def side_for(self, embodiments: Sequence["Embodiment"]) -> int:
        """Return the side of the square that these datasets' frames are letterboxed to."""
        stored = [max(size) for each in embodiments for size in each.frame_sizes.values()]
        return self.image_size or min(max([_LEAST_SIDE, *stored]), USUAL_SIDE)

    def window(self, horizon: int) -> Window:
        return Window(horizon, history=tuple(range(1 - self.frames, 1)) if self.frames > 1 else None)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            reads_prompt=True,
            prompt_is_label=True,
            max_delay=self.max_delay,
            mixes_samples=True,
            bfloat16_on_cpu=True,
            exports_onnx=True,
        )

    def check_prompt(self, prompt: str, tasks: Sequence[str]) -> None:
        if len(tasks) > 1 and prompt not in tasks and not self.text_encoder:
            raise InputError(
                f"compact knows its tasks by their exact words, and {prompt!r} is none of them. "
                f"{suggest(prompt, tasks)} To follow rewordings, train it with model.text_encoder."
            )

    def without_dropout(self) -> Self:
        return self.model_copy(update={"dropout": 0.0})

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        return {"train": TRAIN}

    def camera_places(self, datasets: Sequence[Cameras]) -> list[dict[str, str]]:
        return [{name: f"encoder {n}" for n, name in enumerate(each.names)} for each in datasets]

    def pretrained_parts(self) -> "CompactPretrained":
        return CompactPretrained(self)


class CompactPretrained(Pretrained[CompactSettings]):
    """Stores the training tasks, in the order of the task embeddings, and their text features if any."""

    def input_files(self) -> dict[str, str]:
        return {"text_encoder": self.settings.text_encoder} if self.settings.text_encoder else {}

    def hub_names(self) -> list[str]:
        names, judge = super().hub_names(), self.settings.entailment_model
        if self.settings.text_encoder and not Path(judge).expanduser().exists():
            names.append(judge)
        return names

    def download(self) -> None:
        from egopipe.models.compact.entailment import Entailment

        self.fetch_assets([])
        if self.settings.text_encoder:  # a rollout with other prompts needs it, and may run offline
            Entailment(self.settings.entailment_model)

    def fetch_assets(self, prompts: Sequence[str]) -> dict[str, bytes]:
        from egopipe.models.prompts import encode_prompts

        tasks = json.dumps(list(prompts)).encode()
        return {TASKS_ASSET: tasks, **encode_prompts(self.settings.text_encoder, prompts)}
