"""The client's exceptions. Each message names the cause and the remedy."""


class ClientError(RuntimeError):
    """The base of all errors that the client raises."""


class Refused(ClientError):
    """The server refused the API key or an observation."""


class ServerLost(ClientError):
    """The server cannot be reached. During an episode the client holds instead of raising this."""


class Unsafe(ClientError):
    """The server warned about an observation or its actions. None of those actions has been played."""

    def __init__(self, warnings: list[str]) -> None:
        super().__init__(" ".join([*warnings, 'To continue despite warnings, pass on_warning="log".']))
        self.warnings = warnings
