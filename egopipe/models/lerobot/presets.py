"""The settings of LeRobot's policies, declared here because importing LeRobot takes many seconds.

Each field is a setting that egopipe uses or checks, with LeRobot's default.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from egopipe.config.base import Count, Integer, NotNegative, Positive, Section, Share

_RESNET18 = "ResNet18_Weights.IMAGENET1K_V1"
_ON_THE_HUB = "Upload with `egopipe export --out hf://owner/name`"
_COMPILING = "Set train.compile"
_FROM_THE_DATA = "They follow from the dataset"

# LeRobot's settings that egopipe replaces, each with what to do instead.
REPLACED = {
    "input_features": _FROM_THE_DATA,
    "output_features": _FROM_THE_DATA,
    "normalization_mapping": "Set the run's `normalization`",
    "device": "Set train.device",
    "use_amp": "Set train.precision",
    "dtype": "Set train.precision",
    "trust_remote_code": "egopipe runs no code that comes with a model",
    "use_peft": "These policies train without adapters",
    "compile_model": _COMPILING,
    "compile_mode": _COMPILING,
    "pretrained_path": "Set model.weights",
    "pretrained_revision": "Set model.weights to owner/name@revision",
    "optimizer_eps": "It is always 1e-8",
    "optimizer_fused": "egopipe chooses that by the device",
    "scheduler_name": "Set train.schedule",
    "rtc_config": "Set the `chunking` of the rollout or the client",
    "adapt_to_pi_aloha": "Set the dataset's actions.convention to aloha",
    "use_delta_joint_actions_aloha": "Set the dataset's actions.delta",
    **dict.fromkeys(("push_to_hub", "repo_id", "private", "tags", "license"), _ON_THE_HUB),
}

# Prefixes of the training and execution settings, which a run does not inherit from its initial weights.
NOT_INHERITED = (
    "optimizer_",
    "scheduler_",
    "drop_n_last_frames",
    "n_action_steps",
    "temporal_ensemble_coeff",
    "pretrained_backbone_weights",
    "load_vlm_weights",
    "chunk_size",
    "horizon",
)

Steps = Annotated[Integer, Field(ge=0)]
ChunkLength = Annotated[Count, Field(le=2000)]


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("it should be odd")
    return size


class Preset(Section):
    LABEL: ClassVar[str]
    NORMALIZATION: ClassVar[str] = "zscore"
    PASSED_ON: ClassVar[frozenset[str]]  # the settings that only LeRobot reads

    n_obs_steps: Annotated[Count, Field(le=1)] = 1
    optimizer_lr: Positive
    optimizer_weight_decay: NotNegative

    @property
    def past_steps(self) -> int:
        """The number of observations before the present that the policy reads. Chunks start at the oldest."""
        return self.n_obs_steps - 1

    @classmethod
    def names(cls) -> set[str]:
        """Return the names of all settings that the policy accepts."""
        return {*cls.model_fields, *cls.PASSED_ON}

    @classmethod
    def inherited(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return those settings of a pretrained policy that its weights depend on."""
        return {
            key: settings[key]
            for key in sorted(cls.names() & settings.keys())
            if not key.startswith(NOT_INHERITED)
        }

    def chunk_length(self, horizon: int) -> int:
        """Return the steps that the policy predicts from the present on, given the dataset's horizon."""
        raise NotImplementedError

    def train(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return `lerobot-train`'s defaults as a `train` section. Some depend on the keys in `given`."""
        return {
            "steps": 100_000,
            "batch_size": 8,
            "lr": self.optimizer_lr,
            "betas": getattr(self, "optimizer_betas", (0.9, 0.999)),
            "weight_decay": self.optimizer_weight_decay,
            "clip": 10.0,
            "ema": None,
        }


class ResNetPreset(Preset):
    vision_backbone: str = "resnet18"
    pretrained_backbone_weights: str | None = _RESNET18


class ActPreset(ResNetPreset):
    LABEL: ClassVar[str] = "ACT"
    PASSED_ON: ClassVar[frozenset[str]] = frozenset(
        """n_action_steps replace_final_stride_with_dilation pre_norm n_heads dim_feedforward
        feedforward_activation n_encoder_layers n_decoder_layers use_vae latent_dim n_vae_encoder_layers
        temporal_ensemble_coeff dropout kl_weight""".split()  # noqa: SIM905
    )

    chunk_size: ChunkLength | None = None
    dim_model: Annotated[Count, Field(multiple_of=4)] = 512
    optimizer_lr: Positive = 1e-5
    optimizer_lr_backbone: NotNegative = 1e-5
    optimizer_weight_decay: NotNegative = 1e-4

    def chunk_length(self, horizon: int) -> int:
        return self.chunk_size or horizon

    def train(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().train(given) | {"warmup_steps": 0}
        if given.keys() & {"schedule", "final_lr_share", "decay_steps", "extends"}:
            return defaults
        # A stable phase without a decay is a constant rate, and lets a longer run resume from this one.
        return defaults | {"schedule": "wsd", "decay_share": 0.0}


class DiffusionPreset(ResNetPreset):
    LABEL: ClassVar[str] = "Diffusion Policy"
    NORMALIZATION: ClassVar[str] = "minmax"
    PASSED_ON: ClassVar[frozenset[str]] = frozenset(
        """n_action_steps resize_shape crop_ratio crop_shape crop_is_random spatial_softmax_num_keypoints
        use_separate_rgb_encoder_per_camera n_groups diffusion_step_embed_dim
        use_film_scale_modulation gradient_checkpointing noise_scheduler_type num_train_timesteps
        beta_schedule beta_start beta_end prediction_type clip_sample_range num_inference_steps
        do_mask_loss_for_padding""".split()  # noqa: SIM905
    )

    n_obs_steps: Annotated[Count, Field(le=256)] = 2
    horizon: ChunkLength | None = None
    down_dims: Annotated[tuple[Count, ...], Field(min_length=1, max_length=10)] = (512, 1024, 2048)
    kernel_size: Annotated[Count, AfterValidator(_odd)] = 5
    drop_n_last_frames: Steps = 7
    use_group_norm: bool = False
    clip_sample: bool = True
    optimizer_lr: Positive = 1e-4
    optimizer_betas: tuple[Share, Share] = (0.95, 0.999)
    optimizer_weight_decay: NotNegative = 1e-6
    scheduler_warmup_steps: Steps = 500

    def chunk_length(self, horizon: int) -> int:
        """Return LeRobot's `horizon`, less the past steps that it includes.

        Unless set, that horizon is rounded to a length which the U-Net can halve at each level.
        """
        past, unit = self.past_steps, 2 ** len(self.down_dims)
        shortest = (past // unit + 1) * unit
        return (self.horizon or max(shortest, (past + horizon) // unit * unit)) - past

    def train(self, given: dict[str, Any]) -> dict[str, Any]:
        own = {"optimizer": "adam", "warmup_steps": self.scheduler_warmup_steps, "final_lr_share": 0.0}
        return super().train(given) | own


class SmolVlaPreset(Preset):
    LABEL: ClassVar[str] = "SmolVLA"
    PASSED_ON: ClassVar[frozenset[str]] = frozenset(
        """n_action_steps max_state_dim max_action_dim resize_imgs_with_padding empty_cameras
        tokenizer_max_length freeze_vision_encoder train_expert_only train_state_proj
        add_image_special_tokens attention_mode prefix_length num_expert_layers num_vlm_layers
        self_attn_every_n_layers expert_width_multiplier min_period max_period""".split()  # noqa: SIM905
    )

    chunk_size: ChunkLength | None = None
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    load_vlm_weights: bool = False
    pad_language_to: Literal["longest", "max_length"] = "longest"
    num_steps: Count = 10
    use_cache: Literal[True] = True  # without which LeRobot cannot sample
    optimizer_lr: Positive = 1e-4
    optimizer_betas: tuple[Share, Share] = (0.9, 0.95)
    optimizer_weight_decay: NotNegative = 1e-10
    optimizer_grad_clip_norm: NotNegative = 10
    scheduler_warmup_steps: Steps = 1000
    scheduler_decay_steps: Count = 30_000
    scheduler_decay_lr: NotNegative = 2.5e-6

    def chunk_length(self, horizon: int) -> int:
        return self.chunk_size or horizon

    def train(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().train(given) | {
            "clip": self.optimizer_grad_clip_norm or None,
            "warmup_steps": self.scheduler_warmup_steps,
            "final_lr_share": min(1.0, self.scheduler_decay_lr / self.optimizer_lr),
        }
        steps = given.get("steps", defaults["steps"])
        if given.get("schedule") == "wsd" or given.get("extends") or not isinstance(steps, int | float):
            return defaults
        if steps < self.scheduler_decay_steps and not given.get("decay_steps"):
            # LeRobot squeezes the whole schedule into a shorter training.
            fraction = max(0, steps) / self.scheduler_decay_steps
            return defaults | {"warmup_steps": int(self.scheduler_warmup_steps * fraction)}
        return defaults | {"decay_steps": self.scheduler_decay_steps}


PRESETS: dict[str, type[Preset]] = {"act": ActPreset, "diffusion": DiffusionPreset, "smolvla": SmolVlaPreset}
