"""Augment the images of a training batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from egopipe.base.console import notice
from egopipe.config.augment import AugmentSettings
from egopipe.config.cameras import Role, guessed_role
from egopipe.training.augment import colour, geometry
from egopipe.training.augment.draws import Draws
from egopipe.training.augment.transfer import send

# One camera's batched operations in their order, each with an array or tensor that has a row for each sample.
Plan = Sequence[tuple[str, Any]]

# With this many values in a camera's batch, a graph's idle colour operations take an H100 half a millisecond,
# by their bytes. That is about what the host needs to launch the others.
_MOST_VALUES_FOR_A_FIXED_ORDER = 4_000_000


class Augmenter:
    """Apply a crop, a rotation, a shift, colour jitter and any extra transforms, in that order.

    Args:
        settings: The `augment` section of the config.
        compiled: Whether to fuse each colour operation with torch.compile on a GPU.
    """

    def __init__(self, settings: AugmentSettings, compiled: bool = False) -> None:
        self._settings, self._compiled = settings, compiled
        self._extra: list[nn.Module] = []
        if settings.enabled and settings.extra:
            # Importing torchvision takes seconds, and the batched path does not need it.
            from egopipe.training.augment.per_image import Extra

            self._extra = [Extra(entry) for entry in settings.extra]
            names = ", ".join(entry.name for entry in settings.extra)
            notice(f"augment.extra has no batched form, so it runs per image, which is slower: {names}")

    @property
    def is_batched(self) -> bool:
        """Whether nothing runs per image, so that `plans` and `apply` can do all of the work."""
        return self._settings.is_batched

    def __call__(
        self,
        images: Mapping[str, Tensor],
        present: Mapping[str, Tensor],
        seed: int,
        rows: slice | None = None,
        total: int | None = None,
        role_of: Callable[[str], Role] = guessed_role,
    ) -> dict[str, Tensor]:
        """Return augmented copies of the images.

        All T frames of a sample get the same transform.

        Args:
            images: For each camera, float32 (B, 3, H, W) or (B, T, 3, H, W) in [0, 1].
            present: For each camera, which samples have it. The others come out black.
            seed: Decides every random draw.
            rows: Where these samples lie in the whole batch, if they are a part of it. They get the draws
                that they would get there.
            total: The size of the whole batch.
            role_of: Returns a camera's role, which decides whether it gets geometric transforms.
        """
        if not self._settings.enabled:
            return dict(images)
        augmented = {}
        for camera, batch in images.items():
            draws = Draws(self._settings, seed, camera, rows or slice(None), total or len(batch))
            if len(range(draws.total)[draws.rows]) != len(batch):
                raise ValueError(f"Rows {rows} of {total} do not describe a batch of {len(batch)}.")
            if not self._settings.changes_frames:
                augmented[camera] = batch  # the loader has made absent frames black
                continue
            frames = batch if batch.ndim == 5 else batch.unsqueeze(1)
            moves = self._settings.may_move(camera, role_of(camera))
            if self._settings.batched:
                plan = self._plan(draws, frames.shape[-2], frames.shape[-1], moves)
                frames = self._batched(frames, [(name, send(values, frames)) for name, values in plan])
            if self._extra or not self._settings.batched:
                frames = self._per_image(frames, draws, moves)
            augmented[camera] = _blackened(frames, present[camera]).view(batch.shape)
        return augmented

    def gains_from_a_graph(self, values: int) -> bool:
        """Return whether `apply` in a graph beats a call, for a batch with this many values from a camera.

        A graph cannot change the order of the colour operations, so it runs up to 15 to do the work of four.
        """
        changes = sum(bool(getattr(self._settings, name)) for name in colour.OPERATIONS)
        has_order = self._settings.changes_frames and changes > 1
        return not has_order or values <= _MOST_VALUES_FOR_A_FIXED_ORDER

    def plans(
        self,
        sizes: Mapping[str, Sequence[int]],
        seed: int,
        rows: slice,
        total: int,
        role_of: Callable[[str], Role],
    ) -> dict[str, Plan]:
        """Do the host's half of a call, given each camera's height and width.

        Only the values of the plans depend on the seed, so `apply` can be recorded as a CUDA graph.
        """
        if not self._settings.changes_frames:
            return {}
        plans = {}
        for camera, (height, width) in sizes.items():
            draws = Draws(self._settings, seed, camera, rows, total)
            moves = self._settings.may_move(camera, role_of(camera))
            plans[camera] = self._plan(draws, height, width, moves, fixed_order=True)
        return plans

    def apply(
        self, plans: Mapping[str, Plan], images: Mapping[str, Tensor], present: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Do the device's half of a call, with `plans` whose values are float32 tensors on the device."""
        augmented = dict(images)
        for camera, plan in plans.items():
            batch = images[camera]
            frames = self._batched(batch if batch.ndim == 5 else batch.unsqueeze(1), plan)
            augmented[camera] = _blackened(frames, present[camera]).view(batch.shape)
        return augmented

    def _plan(self, draws: Draws, height: int, width: int, moves: bool, fixed_order: bool = False) -> Plan:
        """Draw the batched operations. `moves` says whether geometric transforms apply."""
        plan, factors = [], draws.jitter_factors()
        if moves and self._settings.crops:
            plan.append(("crop", geometry.crop_lines(draws.boxes(height, width), height, width)))
        if moves and self._settings.rotation:
            plan.append(("rotation", geometry.rotation_lines(draws.degrees(), height, width)))
        if moves and self._settings.shift:
            plan.append(("shift", geometry.shift_lines(draws.offsets(), height, width)))
        return [*plan, *(colour.in_fixed_order(factors) if fixed_order else factors.items())]

    def _batched(self, original: Tensor, plan: Plan) -> Tensor:
        """Transform the whole batch at once, and return new frames."""
        frames = original
        for name, lines in plan:
            if name in geometry.OPERATIONS:
                frames = geometry.OPERATIONS[name](frames, lines)
        if frames is original:
            # Jitter works in place, and is several times faster on separate colour planes.
            frames = original.clone(memory_format=torch.contiguous_format)
        for name, factors in plan:
            if name in colour.OPERATIONS:
                colour.change_(frames, name, factors, self._compiled and frames.is_cuda)
        return frames

    def _per_image(self, frames: Tensor, draws: Draws, moves: bool) -> Tensor:
        """Apply the extra transforms, and all others if `batched` is off, to one sample at a time."""
        from egopipe.training.augment import per_image

        transforms, only_for = [], {}
        if not self._settings.batched:
            if moves and self._settings.crops:
                transforms.append(per_image.crop(self._settings, *frames.shape[-2:]))
            if moves and self._settings.rotation:
                transforms.append(per_image.rotation(self._settings))
            if moves and self._settings.shift:
                transforms.append(per_image.shift(self._settings, *frames.shape[-2:]))
            transforms.append(per_image.jitter(self._settings))
            only_for[transforms[-1]] = draws.jittered().tolist()
        return per_image.apply_each([*transforms, *self._extra], frames, draws.image_seeds(), only_for)


def _blackened(frames: Tensor, present: Tensor) -> Tensor:
    """Make the samples that lack the camera black again, in place."""
    return frames.mul_(present.view(-1, 1, 1, 1, 1))
