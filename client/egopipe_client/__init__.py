"""The robot's client for `egopipe serve`.

Give it an observation each tick, and it returns an action at once.
"""

from egopipe_client.client import Client
from egopipe_client.errors import ClientError, Refused, ServerLost, Unsafe

__all__ = ["Client", "ClientError", "Refused", "ServerLost", "Unsafe"]
