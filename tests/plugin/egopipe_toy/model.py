"""A toy model that reads two frames, as another package would add it. This half is light."""

from typing import Literal

from egopipe import ModelSettings, Window


class ToySettings(ModelSettings):
    name: Literal["toy"] = "toy"
    """A linear map from the states and mean colours of two frames."""
    gap: int = 1
    """How many frames the earlier one lies before the present."""

    def window(self, horizon):
        return Window(horizon, history=(-self.gap, 0))

    def run_defaults(self):
        return {"train": {"lr": 0.01, "ema": None}}

    def build(self, embodiments, assets):
        from egopipe_toy.network import Toy

        return Toy(embodiments)
