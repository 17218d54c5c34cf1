"""Drives a robot from `egopipe serve`: an observation goes in each tick, and an action comes out at once."""

from egopipe_client.client import Client
from egopipe_client.errors import ClientError, Refused, ServerLost, Unsafe

__all__ = ["Client", "ClientError", "Refused", "ServerLost", "Unsafe"]
