"""One entry under `abtests`."""

from egopipe.config.base import Section


class AbTestConfig(Section):
    run: str
    """The run that both arms override."""
