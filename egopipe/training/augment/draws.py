"""Draw the random parameters of augmentation, with the same distributions as torchvision.

They follow from the run's seed, the step and the sample's place in the global batch. Pixels, missing cameras,
micro-batches and the number of devices do not change them.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from egopipe.config.augment import AugmentSettings
from egopipe.training.augment.colour import OPERATIONS

_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class Draws:
    """The draws for one camera, and for `rows` of a global batch of `total` samples.

    Each camera and purpose has its own random stream, so that an absent camera or a changed setting affects
    no other draw.
    """

    settings: AugmentSettings
    seed: int
    camera: str
    rows: slice
    total: int

    def jitter_factors(self) -> dict[str, np.ndarray]:
        """Draw a factor per sample for each operation in use, in an order that all cameras share.

        A sample that is not `jittered` gets neutral factors, so the batch can be processed as a whole.
        """
        names = list(OPERATIONS)
        np.random.default_rng(self.seed).shuffle(names)
        factors, jittered = {}, self.jittered()
        for name in names:
            if strength := getattr(self.settings, name):
                bounds = (-strength, strength) if name == "hue" else (max(0, 1 - strength), 1 + strength)
                neutral = np.float32(0 if name == "hue" else 1)
                factors[name] = np.where(jittered, self._uniform(name, *bounds)[:, 0], neutral)
        return factors

    def jittered(self) -> np.ndarray:
        """Draw for each sample whether its colours change."""
        return self._uniform("jitter share", 0, 1)[:, 0] < self.settings.jitter_share

    def degrees(self) -> np.ndarray:
        return self._uniform("rotation", -self.settings.rotation, self.settings.rotation)[:, 0]

    def offsets(self) -> np.ndarray:
        """Draw each sample's shift, as whole rows and columns."""
        most = self.settings.shift
        return self._stream("shift").integers(-most, most + 1, (self.total, 2))[self.rows]

    def boxes(self, height: int, width: int) -> np.ndarray:
        """Draw each sample's (top, left, height, width): the first attempt that fits, or a central box."""
        least, most = self.settings.crop_ratio
        area = self._uniform("area", *self.settings.crop_scale, _CROP_ATTEMPTS)
        ratio = np.exp(self._uniform("ratio", np.log(least), np.log(most), _CROP_ATTEMPTS))
        frame = np.array([height, width])
        attempts = np.round(np.sqrt(np.stack([area / ratio, area * ratio], axis=-1)) * frame)
        fits = ((attempts >= 1) & (attempts <= frame)).all(axis=-1)
        sizes = attempts[np.arange(len(attempts)), fits.argmax(axis=1)]
        corners = np.floor(self._uniform("corner", 0, 1, 2) * (frame - sizes + 1))

        central = np.round(frame * [min(1, 1 / least), min(1, most)]).clip(min=1)
        fallback = np.concatenate([(frame - central) // 2, central])
        return np.where(fits.any(axis=1, keepdims=True), np.hstack([corners, sizes]), fallback)

    def image_seeds(self) -> list[int]:
        return self._stream("per image").integers(2**63, size=self.total)[self.rows].tolist()

    def _uniform(self, purpose: str, low: float, high: float, count: int = 1) -> np.ndarray:
        """Draw (rows, count) uniform numbers.

        The whole batch's are drawn, so that its split does not matter.
        """
        unit = self._stream(purpose).random((self.total, count), dtype=np.float32)[self.rows]
        return np.float32(low) + np.float32(high - low) * unit

    def _stream(self, purpose: str) -> np.random.Generator:
        key = (zlib.crc32(self.camera.encode()), zlib.crc32(purpose.encode()))
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
