"""The `evaluate` and `profile` sections of a run."""

from egopipe.config.base import Section


class EvaluateSettings(Section):
    pass


class ProfileSettings(Section):
    pass
