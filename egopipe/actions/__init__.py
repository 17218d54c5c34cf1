"""What a model sees of states and actions: one definition for statistics, training and serving."""

from egopipe.actions.space import ActionSpace

__all__ = ["ActionSpace"]
