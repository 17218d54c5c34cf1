"""The augmentation of a training batch."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from egopipe.base.console import notice
from egopipe.config.augment import AugmentSettings
from egopipe.config.cameras import Role, guessed_role
from egopipe.training.augment import colour, geometry
from egopipe.training.augment.draws import Draws


class Augmenter:
    """Applies a crop, a rotation, a shift, colour jitter and any extra transforms, in that order."""

    def __init__(self, settings: AugmentSettings, compiled: bool = False) -> None:
        """`compiled` fuses each colour operation on a GPU."""
        self._settings, self._compiled = settings, compiled
        self._extra: list[nn.Module] = []
        if settings.enabled and settings.extra:
            # Importing torchvision takes seconds, and the batched path does not need it.
            from egopipe.training.augment.per_image import Extra

            self._extra = [Extra(entry) for entry in settings.extra]
            names = ", ".join(entry.name for entry in settings.extra)
            notice(f"augment.extra has no batched form, so it runs per image, which is slower: {names}")

    def __call__(
        self,
        images: Mapping[str, Tensor],
        present: Mapping[str, Tensor],
        seed: int,
        rows: slice | None = None,
        total: int | None = None,
        role_of: Callable[[str], Role] = guessed_role,
    ) -> dict[str, Tensor]:
        """Return augmented copies of float32 (B, 3, H, W) or (B, T, 3, H, W) images in [0, 1].

        All T frames of a sample get the same change.
        A frame that is not `present` comes out black. The result follows from `seed` alone. For a part of
        a batch, `rows` and `total` give its place in the whole, and it gets the draws that it would there.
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
                frames = self._batched(frames, draws, moves)
            if self._extra or not self._settings.batched:
                frames = self._per_image(frames, draws, moves)
            augmented[camera] = frames.mul_(present[camera].view(-1, 1, 1, 1, 1)).view(batch.shape)
        return augmented

    def _batched(self, original: Tensor, draws: Draws, moves: bool) -> Tensor:
        frames = original
        if moves and self._settings.crops:
            frames = geometry.resized_crop(frames, draws.boxes(*frames.shape[-2:]))
        if moves and self._settings.rotation:
            frames = geometry.rotate(frames, draws.degrees())
        if moves and self._settings.shift:
            frames = geometry.shift(frames, draws.offsets())
        if frames is original:
            # Jitter works in place, and is several times faster on separate colour planes.
            frames = original.clone(memory_format=torch.contiguous_format)
        return colour.jitter_(frames, draws.jitter_factors(), self._compiled and frames.is_cuda)

    def _per_image(self, frames: Tensor, draws: Draws, moves: bool) -> Tensor:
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
