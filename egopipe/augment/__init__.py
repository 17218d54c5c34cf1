"""Image augmentation and normalization, a batch at a time, on the device that holds the batch."""

from egopipe.augment.augmenter import Augmenter
from egopipe.augment.colour import normalize

__all__ = ["Augmenter", "normalize"]
