"""HPT as a `PolicyModel`, for one embodiment or several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from egopipe.models import flow
from egopipe.models.bodies import BodyPart, Meaning, steps
from egopipe.models.hpt.encoders import ImageEncoder
from egopipe.models.hpt.head import FlowHead
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.hpt.sizes import SIZES, HptSize
from egopipe.models.hpt.trunk import Stem, StemOutput, Trunk
from egopipe.models.hpt.wiring import EmbodimentModules, wire
from egopipe.models.interface import ActionPrefix, Embodiment, Example, Observation
from egopipe.models.layers import linears_to_bfloat16
from egopipe.models.prompts import PromptFeatures
from egopipe.models.transport import alignment_loss

_EMPTY_BATCH_SIDE = 224  # any size will do for a batch with no images


class Hpt(flow.FlowModel):
    TAKES_FAST_PATHS = True

    def __init__(
        self, settings: HptSettings, embodiments: Sequence[Embodiment], assets: Mapping[str, bytes]
    ) -> None:
        super().__init__(settings, embodiments)
        prompts = PromptFeatures(assets) if settings.text_encoder else None
        self.settings, self.prompts, self.image_size = settings, prompts, settings.image_size
        self.wirings = wire(settings, embodiments)
        size, dropout = SIZES[settings.size], settings.dropout
        width = size.trunk.width
        cameras = {number for wiring in self.wirings.values() for number in wiring.camera_stems.values()}
        state_dims = [embodiment.state_dim for embodiment in embodiments if embodiment.state_dim]

        self.encoders = nn.ModuleList(ImageEncoder(settings, width) for _ in cameras)
        self.camera_stems = nn.ModuleList(Stem(width, size, dropout) for _ in cameras)
        self.state_stems = nn.ModuleList(Stem(state_dim, size, dropout) for state_dim in state_dims)
        self.text_stem = Stem(prompts.width, size, dropout, mlp=False) if prompts else None
        self.trunk = Trunk(size, settings.stochastic_depth)
        heads = {wiring.head for wiring in self.wirings.values()}
        self.heads = nn.ModuleList(self._new_head(number, size) for number in sorted(heads))

    def cameras(self, embodiment: str) -> tuple[str, ...]:
        return self.wirings[embodiment].embodiment.cameras

    def noise_shape(self, embodiment: str) -> tuple[int, int]:
        wiring = self.wirings[embodiment]
        return wiring.embodiment.horizon, self._head(wiring).action_dim

    def host_context(
        self, embodiment: str, prompts: Sequence[str], state: np.ndarray, present: Mapping[str, np.ndarray]
    ) -> dict[str, Tensor]:
        wiring = self.wirings[embodiment]
        context = self.prompts.batch(prompts) if self.prompts else {}
        for camera, has_frame in present.items():
            if not has_frame.all():
                context[_rows_key(camera)] = torch.from_numpy(np.flatnonzero(has_frame))
        if wiring.action_slots != tuple(range(self._head(wiring).action_dim)):
            context["action_slots"] = torch.tensor(wiring.action_slots)
        return context

    def forward(self, examples: Sequence[Example]) -> tuple[list[Tensor], Tensor | None]:
        losses, aligned = [], []
        for example in examples:
            condition, features = self._condition(example.observation)
            losses.append(self._flow_losses(example, condition))
            aligned.append(features)
        return losses, alignment_loss(self.settings.ot_weight, aligned, examples)

    def continue_actions(
        self, observation: Observation, noise: Tensor, previous: ActionPrefix | None
    ) -> Tensor:
        condition, _ = self._condition(observation)
        head, slots = (
            self._head(self.wirings[observation.embodiment]),
            observation.context.get("action_slots"),
        )
        if previous is not None and slots is not None:
            previous = previous.widened(partial(_in_slots, slots, head.action_dim))
        actions = self.sample_flow(head.conditioned_on(condition), noise, previous)
        return actions if slots is None else actions.index_select(-1, slots)

    def repeated_blocks(self) -> list[nn.Module]:
        head_blocks = [block for head in self.heads for block in head.get_submodule("blocks").children()]
        return [*self.encoders, *self.trunk.blocks, *head_blocks]

    def outer_layers(self) -> list[nn.Module]:
        return [head.get_submodule(name) for head in self.heads for name in ("action_in", "action_out")]

    def body_parts(self) -> dict[str, list[BodyPart]]:
        return {name: list(self._parts_of(wiring)) for name, wiring in self.wirings.items()}

    def prepare_for_inference(self) -> None:
        if self.prompts and self.settings.language_model:
            self.prompts.allow_new_prompts(self.settings.language_model)

    def store_in_bfloat16(self) -> None:
        linears_to_bfloat16([self.camera_stems, self.state_stems, self.trunk, self.heads])

    def assets(self) -> dict[str, bytes]:
        return self.prompts.assets if self.prompts else {}

    def _parts_of(self, wiring: EmbodimentModules) -> Iterator[BodyPart]:
        for camera, number in wiring.camera_stems.items():
            yield BodyPart("the encoder", (f"encoders.{number}.", f"camera_stems.{number}."), camera)
        if wiring.state_stem is not None:
            stem = f"state_stems.{wiring.state_stem}."
            state = [Meaning("state", n) for n in range(wiring.embodiment.state_dim)]
            yield BodyPart("the state's stem", (stem,), axes={f"{stem}embed.0.weight": (1, state)})
        head, prefix = self._head(wiring), f"heads.{wiring.head}."
        by_slot = {slot: Meaning("action", n) for n, slot in enumerate(wiring.action_slots)}
        slots = [by_slot.get(slot) for slot in range(head.action_dim)]
        axes = {"action_in.weight": 1, "action_out.weight": 0, "action_out.bias": 0}
        yield BodyPart(
            "the head",
            (prefix,),
            axes={
                f"{prefix}step_table": (0, steps(len(head.step_table))),
                **{prefix + name: (axis, slots) for name, axis in axes.items()},
            },
        )

    def _new_head(self, number: int, size: HptSize) -> FlowHead:
        users = [wiring for wiring in self.wirings.values() if wiring.head == number]
        action_dim = 1 + max(max(wiring.action_slots) for wiring in users)
        horizon = max(wiring.embodiment.horizon for wiring in users)
        return FlowHead(action_dim, horizon, size, self.settings.dropout)

    def _head(self, wiring: EmbodimentModules) -> FlowHead:
        return cast(FlowHead, self.heads[wiring.head])

    def _condition(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return the trunk's action tokens, and the features that the optimal-transport loss aligns."""
        wiring, context = self.wirings[observation.embodiment], observation.context
        stems: list[StemOutput] = []
        if wiring.state_stem is not None:
            stems.append(StemOutput(self.state_stems[wiring.state_stem](observation.state[:, None])))
        stems += [
            self._encode_camera(observation, camera, number) for camera, number in wiring.camera_stems.items()
        ]
        if self.text_stem:
            stems.append(StemOutput(self.text_stem(context["text"], context.get("text_visible"))))
        return self.trunk(stems, observation.state.shape[0])

    def _encode_camera(self, observation: Observation, camera: str, number: int) -> StemOutput:
        """Encode one camera. Absent frames are left out, so they cost nothing and do not skew batch norm."""
        images, rows = observation.images.get(camera), observation.context.get(_rows_key(camera))
        if images is None:
            # The encoder still runs, on no rows, because the other ranks wait for it in their collectives.
            side = self.image_size or _EMPTY_BATCH_SIDE
            images = observation.state.new_zeros(0, 3, side, side)
        frames = images if rows is None else images.index_select(0, rows)
        tokens = self.camera_stems[number](self.encoders[number](frames))
        if rows is None or not len(rows):
            return StemOutput(tokens)
        return StemOutput(
            tokens.new_zeros(len(images), *tokens.shape[1:]).index_copy_(0, rows, tokens),
            rows.new_zeros(len(images), dtype=torch.bool).index_fill_(0, rows, True),
        )

    def _flow_losses(self, example: Example, condition: Tensor) -> Tensor:
        actions, observation, draws = example.actions, example.observation, example.draws
        head = self._head(self.wirings[observation.embodiment])
        if (slots := observation.context.get("action_slots")) is not None:
            actions = _in_slots(slots, head.action_dim, actions)
        velocity_at = partial(head, condition=flow.for_each_draw(condition, draws))
        return self.flow_losses(velocity_at, replace(example, actions=actions)).mean(dim=1)


def _in_slots(slots: Tensor, width: int, actions: Tensor) -> Tensor:
    """Scatter actions into the dimensions `slots` of a zero tensor with `width` dimensions."""
    return actions.new_zeros(*actions.shape[:2], width).index_copy_(-1, slots, actions)


def _rows_key(camera: str) -> str:
    """Return the context key that lists the samples with this camera. It is absent if all have it."""
    return f"rows/{camera}"
