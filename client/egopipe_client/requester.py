"""Ask one model for chunks, whether it is served or an export, and reconnect to it."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from egopipe_client.errors import ClientError, ServerLost
from egopipe_client.link import Link
from egopipe_client.local import LocalLink, is_folder
from egopipe_client.observations import Shrinker

_MODEL_KEYS = (  # the metadata that must be the same after a reconnection
    *("state_dim", "action_dim", "state_names", "action_names", "state_kept", "targets"),
    *("horizon", "fps", "history", "image_sizes", "chunkings", "max_delay"),
    *("rotations", "turns", "convention", "action_range", "default_prompt"),
    *("model_date", "model_step", "ema"),
)
_SECONDS_BETWEEN_ATTEMPTS = 0.1


class Requester:
    """Connect to a model, and send it requests. `metadata` describes the model."""

    def __init__(
        self, url: str | os.PathLike[str], api_key: str | None, timeout: float, on_warning: str
    ) -> None:
        self._timeout, self._on_warning, self._is_closed = timeout, on_warning, False
        key = api_key or os.environ.get("EGOPIPE_API_KEY")
        self.link = LocalLink(url) if is_folder(url) else Link(os.fspath(url), key, timeout)
        try:
            self.metadata: dict[str, Any] = self.retry(self.link.open)
            if not isinstance(self.metadata, dict) or not self.metadata.keys() >= {*_MODEL_KEYS, "strict"}:
                raise ClientError(
                    f"{self.link.url} does not describe its model. Serve it with an egopipe that is as new "
                    "as this client."
                )
        except BaseException:
            self.close()
            raise
        self._shrink = Shrinker(self.metadata["image_sizes"])

    def ask(self, observations: Sequence[dict[str, Any]], joining: Mapping[str, Any]) -> dict[str, Any]:
        """Request a chunk, and return the reply.

        Args:
            observations: The observation window. Early in an episode, its first frame is repeated.
            joining: The request's keys for real-time chunking, if any.
        """
        *past, request = (
            self._shrink(observations[max(0, len(observations) - 1 + ago)])
            for ago in self.metadata["history"]
        )
        if past:
            request["past"] = past
        return self.link.ask({**request, **joining, "on_warning": self._on_warning})

    def actions_in(self, reply: Mapping[str, Any]) -> np.ndarray:
        """Return a reply's actions. Refuse any but finite ones."""
        actions, width = np.asarray(reply.get("actions")), self.metadata["action_dim"]
        is_chunk = actions.dtype.kind in "fiu" and actions.shape[1:] == (width,) and len(actions)
        if is_chunk and (np.abs(actions) <= np.finfo(np.float32).max).all():
            return actions.astype(np.float32)
        raise ClientError(
            f"The actions from {self.link.url} are not rows of {width} finite numbers, so none is played. "
            "Check the server, and anything that relays its replies."
        )

    def reconnect(self) -> None:
        """Try once to reconnect, and refuse a server that now has another model.

        No request is sent here, so that the next one carries a fresh observation.
        """
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
        metadata = self.link.open()
        if changed := [key for key in _MODEL_KEYS if metadata.get(key) != self.metadata[key]]:
            self.link.close()
            raise ClientError(
                f"{self.link.url} now serves another model, which differs in {', '.join(changed)}. Serve "
                "the earlier one, or make a new Client."
            )
        self.metadata = metadata

    def retry(self, attempt: Callable[[], Any]) -> Any:
        """Call `attempt` until it reaches the server or the timeout passes."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return attempt()
            except ServerLost as error:
                if self._is_closed or time.monotonic() > deadline:
                    raise ServerLost(f"{error} Start `egopipe serve`, or raise `timeout`.") from None
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)

    def close(self) -> None:
        """Close the connection, which also ends a request in flight."""
        self._is_closed = True
        self.link.close()
