"""The networks of `compact`: keypoints from each camera, and an MLP that turns noise into an action chunk."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models import flow
from egopipe.models.bodies import BodyPart, Meaning, steps
from egopipe.models.compact.joining import joined
from egopipe.models.compact.objective import Objective
from egopipe.models.compact.settings import TASKS_ASSET, CompactSettings
from egopipe.models.compact.tasks import Tasks
from egopipe.models.compact.vision import KeypointEncoder, encoded_width
from egopipe.models.interface import ActionPrefix, Embodiment, Example, Observation
from egopipe.models.layers import linears_to_bfloat16
from egopipe.models.transport import alignment_loss

_TIME_FREQUENCIES = 8
# Near time 0, a small error in a predicted chunk is a huge one in its velocity. Earlier times get the
# weight of this one.
_LEAST_WEIGHTED_TIME = 0.2
_OBSERVATION_GAIN = 3.0  # small moves of a keypoint matter, so the first layer starts out sensitive to them


class GatedBlock(nn.Module):
    """A residual SwiGLU block. Its products of features learn geometry quickly, such as relative
    positions.

    With `tasks`, each of them scales and shifts the block's input.
    """

    def __init__(self, width: int, dropout: float, tasks: int = 0) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.task_table = nn.Parameter(torch.zeros(tasks, 2 * width)) if tasks else None

    def forward(self, hidden: Tensor, task: Tensor | None = None) -> Tensor:
        normed = self.norm(hidden)
        if self.task_table is not None and task is not None:
            gain, bias = functional.embedding(task, self.task_table).to(normed.dtype).chunk(2, dim=-1)
            normed = normed * (1 + gain) + bias
        gate, value = self.up(normed).chunk(2, dim=-1)
        return hidden + self.down(self.dropout(functional.silu(gate) * value))


class FlowBlock(nn.Module):
    """A residual MLP block of the denoiser, conditioned on the observation by an additive shift."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.shift, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        """Update `hidden` (B, draws, width). All draws of a sample share its `condition` (B, 1, width)."""
        return hidden + self.down(functional.silu(self.up(self.norm(hidden)) + self.shift(condition)))


class EmbodimentLayers(nn.Module):
    """One embodiment's encoders and its input and output layers. The MLPs between them are shared."""

    def __init__(self, settings: CompactSettings, embodiment: Embodiment, tasks: int) -> None:
        super().__init__()
        self.embodiment = embodiment
        inputs = settings.frames * (embodiment.state_dim + encoded_width(settings) * len(embodiment.cameras))
        chunk = embodiment.horizon * embodiment.action_dim
        # To predict a velocity, the MLP must be wide enough to carry all of the chunk's noise through.
        # Otherwise it predicts the clean chunk, from which the velocity follows.
        self.predicts_velocity = settings.loss == "squared" and 2 * chunk <= settings.width
        self.encoders = nn.ModuleList(KeypointEncoder(settings, tasks) for _ in embodiment.cameras)
        self.observation_in = nn.Linear(inputs, settings.width)
        self.actions_in = nn.Linear(chunk + 2 * _TIME_FREQUENCIES, settings.width)
        self.actions_out = nn.Linear(settings.width, chunk)
        nn.init.normal_(self.observation_in.weight, std=_OBSERVATION_GAIN / max(1, inputs) ** 0.5)
        nn.init.zeros_(self.actions_out.weight)
        if settings.loss == "absolute":
            self.course_out = nn.Linear(settings.width, chunk)
            nn.init.zeros_(self.course_out.weight)
        if settings.max_delay:
            self.held_table = nn.Parameter(torch.zeros(embodiment.horizon, settings.width))

    def parts(self, settings: CompactSettings, prefix: str) -> list[BodyPart]:
        """Describe these layers, whose tensors' names begin with `prefix`."""
        own, ages = self.embodiment, range(settings.frames - 1, -1, -1)
        seen = [Meaning("state", n, (age,)) for age in ages for n in range(own.state_dim)]
        features = [(age, n) for age in ages for n in range(encoded_width(settings))]
        seen += [Meaning("camera", name, feature) for name in own.cameras for feature in features]
        chunk = [Meaning("action", n, (step,)) for step in range(own.horizon) for n in range(own.action_dim)]
        times = [Meaning("time", n) for n in range(2 * _TIME_FREQUENCIES)]
        held = {f"{prefix}held_table": (0, steps(own.horizon))} if settings.max_delay else {}
        outputs = ["actions_out", "course_out"] if settings.loss == "absolute" else ["actions_out"]
        return [
            *(
                BodyPart("the encoder", (f"{prefix}encoders.{n}.",), name)
                for n, name in enumerate(own.cameras)
            ),
            BodyPart(
                "the input layers",
                (f"{prefix}observation_in.", f"{prefix}actions_in.", f"{prefix}held_table"),
                axes={
                    f"{prefix}observation_in.weight": (1, seen),
                    f"{prefix}actions_in.weight": (1, chunk + times),
                    **held,
                },
            ),
            BodyPart(
                f"the layer that outputs {'velocities' if self.predicts_velocity else 'chunks'}",
                tuple(f"{prefix}{layer}." for layer in outputs),
                axes={
                    f"{prefix}{layer}.{name}": (0, chunk) for layer in outputs for name in ("weight", "bias")
                },
            ),
        ]


class Compact(flow.FlowModel):
    """Encodes keypoints, state and task with one MLP, and denoises the action chunk with another."""

    TAKES_FAST_PATHS = True

    def __init__(
        self, settings: CompactSettings, embodiments: Sequence[Embodiment], assets: Mapping[str, bytes]
    ) -> None:
        super().__init__(settings, embodiments)
        self.settings, self._assets = settings, dict(assets)
        self.image_size: int = settings.side_for(embodiments)
        self._numbers = {each.name: number for number, each in enumerate(embodiments)}
        self._tasks = Tasks(settings, assets)
        width, tasks = settings.width, len(self._tasks.texts)
        self.ends = nn.ModuleList(EmbodimentLayers(settings, each, tasks) for each in embodiments)
        self.task_table = nn.Parameter(torch.zeros(tasks, width))
        steered = tasks if settings.steering else 0
        self.trunk = nn.ModuleList(
            GatedBlock(width, settings.dropout, steered) for _ in range(settings.depth)
        )
        self.blocks = nn.ModuleList(FlowBlock(width) for _ in range(settings.depth))

    def cameras(self, embodiment: str) -> tuple[str, ...]:
        return self._layers_of(embodiment).embodiment.cameras

    def draw(self, embodiment: str, samples: int, generator: torch.Generator) -> dict[str, Tensor]:
        draws, own = super().draw(embodiment, samples, generator), self.settings
        if own.shift:
            draws["shift"] = torch.randint(-own.shift, own.shift + 1, (samples, 2), generator=generator)
        if own.input_noise:
            inputs = self._layers_of(embodiment).observation_in.in_features
            draws["input_noise"] = own.input_noise * torch.randn(samples, inputs, generator=generator)
        return draws

    def noise_shape(self, embodiment: str) -> tuple[int, int]:
        own = self._layers_of(embodiment).embodiment
        return own.horizon, own.action_dim

    def host_context(
        self, embodiment: str, prompts: Sequence[str], state: np.ndarray, present: Mapping[str, np.ndarray]
    ) -> dict[str, Tensor]:
        context = {"task": torch.tensor([self._tasks.row(prompt) for prompt in prompts])}
        for camera, has_frame in present.items():
            if not has_frame.all():
                context[f"rows/{camera}"] = torch.from_numpy(np.flatnonzero(has_frame))
        return context

    def forward(self, examples: Sequence[Example]) -> tuple[list[Tensor], Tensor | None]:
        losses: dict[int, Tensor] = {}
        features: dict[int, Tensor] = {}
        for name in dict.fromkeys(each.observation.embodiment for each in examples):
            own = {n: each for n, each in enumerate(examples) if each.observation.embodiment == name}
            sizes = [len(each.actions) for each in own.values()]
            all_losses, all_features = self._losses(joined(list(own.values())))
            losses |= dict(zip(own, all_losses.split(sizes), strict=True))
            features |= dict(zip(own, functional.normalize(all_features, dim=-1).split(sizes), strict=True))
        numbers = range(len(examples))
        aligned = alignment_loss(self.settings.ot_weight, [features[n] for n in numbers], examples)
        return [losses[n] for n in numbers], aligned

    def continue_actions(
        self, observation: Observation, noise: Tensor, previous: ActionPrefix | None
    ) -> Tensor:
        velocity_at = partial(
            self._velocity, self._layers_of(observation.embodiment), self._encode(observation)
        )
        return self.sample_flow(velocity_at, noise * self.settings.temperature, previous)

    def repeated_blocks(self) -> list[nn.Module]:
        return [each for each in self.modules() if isinstance(each, KeypointEncoder | GatedBlock | FlowBlock)]

    def outer_layers(self) -> list[nn.Module]:
        names = ("patches", "scores", "actions_out", "course_out")
        return [layer for name, layer in self.named_modules() if name.endswith(names)]

    def is_adapter(self, parameter: str) -> bool:
        return parameter.endswith(".held_table")

    def remap_state_dict(
        self, weights: Mapping[str, Tensor], assets: Mapping[str, bytes]
    ) -> dict[str, Tensor]:
        """Reorder the task embeddings for this model's tasks. A new task starts from their mean."""
        if TASKS_ASSET not in assets:
            return dict(weights)

        def reordered(table: Tensor) -> Tensor:
            known = dict(zip(json.loads(assets[TASKS_ASSET]), table, strict=True))
            return torch.stack([known.get(task, table.mean(dim=0)) for task in self._tasks.texts])

        return {
            name: reordered(weight) if name.endswith("task_table") else weight
            for name, weight in weights.items()
        }

    def body_parts(self) -> dict[str, list[BodyPart]]:
        return {
            name: self._layers_of(name).parts(self.settings, f"ends.{n}.")
            for name, n in self._numbers.items()
        }

    def prepare_for_inference(self) -> None:
        self._tasks.allow_rewordings()

    def store_in_bfloat16(self) -> None:
        linears_to_bfloat16([self.trunk, self.blocks])

    def assets(self) -> dict[str, bytes]:
        return self._assets

    def _layers_of(self, embodiment: str) -> EmbodimentLayers:
        return cast(EmbodimentLayers, self.ends[self._numbers[embodiment]])

    def _encode(
        self, observation: Observation, shift: Tensor | None = None, input_noise: Tensor | None = None
    ) -> Tensor:
        """Encode an observation as the denoiser's condition (B, 1, width)."""
        layers = self._layers_of(observation.embodiment)
        seen = [
            self._encode_camera(observation, name, partial(encoder, shift=shift))
            for name, encoder in zip(layers.embodiment.cameras, layers.encoders, strict=True)
        ]
        inputs = torch.cat([observation.state.flatten(1), *seen], dim=1)
        if input_noise is not None:
            inputs = inputs + input_noise
        task = observation.context["task"]
        hidden = layers.observation_in(inputs) + functional.embedding(task, self.task_table)
        for block in self.trunk:
            hidden = block(hidden, task)
        return hidden[:, None]

    def _encode_camera(
        self, observation: Observation, camera: str, encoder: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return one camera's encoding, with zeros for samples that lack it.

        Absent frames do not pass through the encoder, where they would skew batch norm.
        """
        images, rows = observation.images.get(camera), observation.context.get(f"rows/{camera}")
        state, task, frames = observation.state, observation.context["task"], self.settings.frames
        width = encoded_width(self.settings) * frames
        if images is None:  # the encoder still runs, on no rows, so that each rank has a gradient for it
            images = state.new_zeros(0, 3, self.image_size, self.image_size)
            rows = state.new_zeros(0, dtype=torch.long)
        if rows is not None:
            images, task = images.index_select(0, rows), task.index_select(0, rows)
        found = encoder(images.flatten(0, -4), task[:, None].expand(-1, frames).flatten())
        found = found.reshape(task.shape[0], width)
        return found if rows is None else found.new_zeros(len(state), width).index_copy(0, rows, found)

    def _velocity(
        self,
        layers: EmbodimentLayers,
        condition: Tensor,
        noisy: Tensor,
        time: Tensor,
        held: Tensor | None = None,
    ) -> Tensor:
        """Predict the velocity of `noisy` (B * draws, horizon, action_dim) at `time`."""
        angles = time[:, None] * torch.logspace(0, 1.5, _TIME_FREQUENCIES, device=time.device)
        hidden = layers.actions_in(torch.cat([noisy.flatten(1), angles.sin(), angles.cos()], dim=1))
        if held is not None:
            hidden = hidden + held.to(hidden.dtype) @ layers.held_table
        hidden, condition = (
            hidden.unflatten(0, (condition.shape[0], -1)) + condition,
            functional.silu(condition),
        )
        for block in self.blocks:
            hidden = block(hidden, condition)
        with torch.autocast(noisy.device.type, enabled=False):  # bfloat16's steps would show in the motion
            predicted = layers.actions_out(hidden.float()).view(noisy.shape)
        return predicted if layers.predicts_velocity else (noisy - predicted) / time[:, None, None]

    def _losses(self, example: Example) -> tuple[Tensor, Tensor]:
        """Return each sample's loss, and its observation's encoding."""
        layers = self._layers_of(example.observation.embodiment)
        shift = example.draws["shift"][0] if self.training and self.settings.shift else None
        input_noise = example.draws["input_noise"] if self.training and self.settings.input_noise else None
        condition = self._encode(example.observation, shift, input_noise)
        velocity_at = partial(self._velocity, layers, condition)
        absolute, objective = self.settings.loss == "absolute", Objective.for_embodiment(layers.embodiment)
        losses = self.flow_losses(velocity_at, example, reduce=objective.chunk_losses if absolute else None)
        if not layers.predicts_velocity:
            time = example.draws["time"].view(losses.shape)
            weights = (time / _LEAST_WEIGHTED_TIME).clamp(max=1)
            losses = losses * (weights if absolute else weights.square())
        losses = losses.mean(dim=1)
        if absolute:  # also at a weight of 0, so that every tensor has a gradient on every rank
            course = layers.course_out(condition).view(example.actions.shape)
            is_pad = example.action_is_pad if self.settings.mask_padded_steps else None
            losses = losses + objective.course_losses(course, example.actions, is_pad)
        return losses, condition
