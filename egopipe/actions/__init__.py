"""How states and actions are encoded for a model. Statistics, training and serving share this code."""

from egopipe.actions.space import ActionSpace

__all__ = ["ActionSpace"]
