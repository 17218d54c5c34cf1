"""What the client raises. Each message names the cause and the remedy."""


class ClientError(RuntimeError):
    """The client cannot go on."""


class Refused(ClientError):
    """The server refused the API key or an observation."""


class ServerLost(ClientError):
    """The server cannot be reached. Within an episode the client holds instead."""


class Unsafe(ClientError):
    """The server warned of an observation or of its actions, and none of those has been played."""

    def __init__(self, warnings: list[str]) -> None:
        super().__init__(" ".join([*warnings, 'To go on despite warnings, pass on_warning="log".']))
        self.warnings = warnings
