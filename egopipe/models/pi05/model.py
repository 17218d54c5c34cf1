"""pi0.5 as a `PolicyModel`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from egopipe.base.errors import InputError
from egopipe.models import flow
from egopipe.models.interface import ActionPrefix, Embodiment, Example, Observation, Sampler
from egopipe.models.layers import linears_to_bfloat16
from egopipe.models.pi05.cameras import assign_slots
from egopipe.models.pi05.expert import Expert
from egopipe.models.pi05.lean_expert import LeanExpert
from egopipe.models.pi05.lora import LoraLinear, add_lora
from egopipe.models.pi05.packing import pack_prefix
from egopipe.models.pi05.prefix import EncodedPrefix, Prefix
from egopipe.models.pi05.prompt import make_tokenizer, prompt_ids, reachable_ids
from egopipe.models.pi05.settings import Pi05Settings
from egopipe.models.pi05.sizes import PUBLISHED_ACTION_WIDTH, PUBLISHED_VOCABULARY, SIZES
from egopipe.models.pi05.vision import VisionTower
from egopipe.models.token_rows import TokenRows

TOKENIZER_ASSET = "tokenizer.model"
SLOTS_ASSET = "camera_slots.json"
_LEAST_DEVIATION = 0.02  # or standardizing would blow up the noise of a blank frame


class Pi05(flow.FlowModel):
    TAKES_FAST_PATHS = True

    def __init__(
        self, settings: Pi05Settings, embodiments: Sequence[Embodiment], assets: Mapping[str, bytes]
    ) -> None:
        super().__init__(settings, embodiments)
        self.settings = settings
        self.size = size = SIZES[settings.size]
        self.image_size = size.vision.image
        self.flash_heads = size.prefix.heads, size.prefix.head_size
        self.embodiments = {embodiment.name: embodiment for embodiment in embodiments}
        self.action_width = _action_width(settings, embodiments)
        # A model file keeps the slots that it was trained with, whatever a later release would detect.
        self.slots: dict[str, dict[str, str]] = (
            json.loads(assets[SLOTS_ASSET])
            if SLOTS_ASSET in assets
            else assign_slots(settings.cameras, embodiments)
        )
        self._assets = {**assets, SLOTS_ASSET: json.dumps(self.slots).encode()}

        uses_bytes = settings.tokenizer_source() is None
        self.tokenizer = make_tokenizer(None if uses_bytes else assets[TOKENIZER_ASSET])
        keeps_published_table = uses_bytes and settings.size == "base"
        vocabulary = PUBLISHED_VOCABULARY if keeps_published_table else self.tokenizer.vocab_size()

        self._reachable: set[int] | None = None
        self._pads_to_any_state = False

        self.recomputes_blocks = recompute = settings.activation_checkpointing
        self.vision = VisionTower(size.vision, size.prefix.width, recompute)
        self.prefix = Prefix(size.prefix, vocabulary, recompute)
        self.expert = Expert(size.expert, self.action_width, recompute)
        self._choose_what_trains()

    def _choose_what_trains(self) -> None:
        """Freeze parameters and add adapters, as `model.mode` says."""
        mode = self.settings.mode
        self.vision.requires_grad_(mode != "expert_only" and any(self.slots.values()))
        self.prefix.requires_grad_(mode == "full")
        if mode == "lora":
            self.expert.blocks.requires_grad_(False)
            self.expert.norm.requires_grad_(False)
            add_lora(self.prefix, self.settings.lora_rank)
            add_lora(self.expert, 2 * self.settings.lora_rank)

    def cameras(self, embodiment: str) -> tuple[str, ...]:
        return tuple(self.slots[embodiment].values())

    def noise_shape(self, embodiment: str) -> tuple[int, int]:
        return self.embodiments[embodiment].horizon, self.action_width

    def host_context(
        self, embodiment: str, prompts: Sequence[str], state: np.ndarray, present: Mapping[str, np.ndarray]
    ) -> dict[str, Tensor]:
        with_state = self.settings.state_in_prompt and self.embodiments[embodiment].state_dim > 0
        ids = [
            prompt_ids(self.tokenizer, task, state[sample] if with_state else None)
            for sample, task in enumerate(prompts)
        ]
        if self._reachable is not None and not all(map(self._reachable.issuperset, ids)):
            raise InputError(
                "A prompt has a token that was not expected, as this tokenizer joins a state's numbers "
                "across spaces. Set train.fast_paths: false, which trains the whole token table."
            )
        room = 0
        if self._pads_to_any_state and with_state:
            room = max(
                len(prompt_ids(self.tokenizer, task, np.ones(state.shape[1]))) for task in set(prompts)
            )
        masks = [present[camera] for camera in self.cameras(embodiment) if camera in present]
        by_slot = np.array(masks, dtype=bool).reshape(len(masks), len(prompts))
        return pack_prefix(ids, by_slot, self.size.vision.tokens, room)

    def forward(self, examples: Sequence[Example]) -> tuple[list[Tensor], Tensor | None]:
        return [self._losses(example) for example in examples], None

    @torch.no_grad()
    def continue_actions(
        self, observation: Observation, noise: Tensor, previous: ActionPrefix | None
    ) -> Tensor:
        velocity_at = partial(self.expert, self._encode(observation))
        previous = previous and previous.widened(self._padded)
        actions = self.sample_flow(velocity_at, noise, previous)
        return actions[:, :, : self.embodiments[observation.embodiment].action_dim]

    def repeated_blocks(self) -> list[nn.Module]:
        return [*self.vision.blocks, *self.prefix.blocks, *self.expert.blocks]

    def float8_parts(self) -> list[nn.Module]:
        return [
            block.get_submodule("mlp") for block in self.prefix.blocks
        ]  # three quarters of the arithmetic

    def outer_layers(self) -> list[nn.Module]:
        return [self.expert.action_in, self.expert.action_out]

    def token_tables(self) -> dict[str, Tensor]:
        return {"prefix.table": self.prefix.table} if self.prefix.table.requires_grad else {}

    def train_token_rows(self, prompts: Sequence[str]) -> dict[str, TokenRows]:
        if not self.token_tables():
            return {}
        self._reachable = reachable_ids(self.tokenizer, prompts)
        self.prefix.rows = TokenRows(self.prefix.table, self._reachable)
        return {"prefix.table": self.prefix.rows}

    def store_in_bfloat16(self) -> None:
        linears_to_bfloat16([self])
        # Merging an adapter into a bfloat16 weight would round a small correction away.
        for layer in self.modules():
            if isinstance(layer, LoraLinear):
                layer.bfloat16()

    def lean_sampler(self) -> Sampler:
        self._pads_to_any_state = True  # or a state with more digits would need a graph of its own
        if self.settings.mode == "lora":
            return self.sample_actions
        expert = LeanExpert(self.expert, self.settings.sampling_steps)

        def sample(observation: Observation, noise: Tensor) -> Tensor:
            actions = expert.sample(self._encode(observation), noise)
            return actions[:, :, : self.embodiments[observation.embodiment].action_dim]

        return sample

    def is_adapter(self, parameter: str) -> bool:
        return parameter.endswith((".lora_in", ".lora_out"))

    def assets(self) -> dict[str, bytes]:
        return dict(self._assets)

    def _padded(self, actions: Tensor) -> Tensor:
        return nn.functional.pad(actions, (0, self.action_width - actions.shape[2]))

    def _losses(self, example: Example) -> Tensor:
        real_dims, actions = example.actions.shape[2], self._padded(example.actions)
        prefix = self._encode(example.observation).mapped(partial(flow.for_each_draw, draws=example.draws))
        dims = real_dims if self.settings.mask_padded_dims else None
        return self.flow_losses(partial(self.expert, prefix), replace(example, actions=actions), dims).mean(1)

    def _encode(self, observation: Observation) -> EncodedPrefix:
        context = observation.context
        # The tower runs even on no images, so that every rank has a gradient for it in every step.
        image_tokens = self.vision(self._present_images(observation))
        flash = self.uses_flash_attention and self.training
        return self.prefix(context["ids"], context["lengths"], image_tokens, context["image_places"], flash)

    def _present_images(self, observation: Observation) -> Tensor:
        """Concatenate and scale the frames of all cameras, leaving out those that a sample lacks."""
        rows = observation.context["image_rows"]
        if not len(rows):
            return torch.empty(0, 3, self.size.vision.image, self.size.vision.image, device=rows.device)
        cameras = self.cameras(observation.embodiment)
        images = torch.cat([observation.images[name] for name in cameras if name in observation.images])
        if len(rows) < len(images):
            images = images.index_select(0, rows)
        if not self.settings.standardize_images:
            return images.mul_(2).sub_(1)
        images -= images.mean(dim=(2, 3), keepdim=True)
        return images / images.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp(min=_LEAST_DEVIATION)


def _action_width(settings: Pi05Settings, embodiments: Sequence[Embodiment]) -> int:
    """Return the width that actions are padded to, or raise if the model cannot take a dataset's."""
    widest = max(embodiments, key=lambda embodiment: embodiment.action_dim)
    if widest.action_dim > PUBLISHED_ACTION_WIDTH and settings.weights_source():
        raise InputError(
            f"Dataset {widest.name!r} has {widest.action_dim} action dimensions, and pretrained pi0.5 takes "
            f"at most {PUBLISHED_ACTION_WIDTH}. Use fewer, or train from scratch with model.weights: random."
        )
    if widest.action_dim > PUBLISHED_ACTION_WIDTH and settings.size == "micro":
        raise InputError(
            f"Dataset {widest.name!r} has {widest.action_dim} action dimensions, and the expert of pi0.5 "
            f"micro has room for {PUBLISHED_ACTION_WIDTH}. Use fewer, or set model.size: tiny."
        )
    return max(PUBLISHED_ACTION_WIDTH, widest.action_dim)
