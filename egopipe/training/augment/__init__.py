"""Image augmentation, a batch at a time, on the device that holds the batch."""

from egopipe.training.augment.augmenter import Augmenter

__all__ = ["Augmenter"]
