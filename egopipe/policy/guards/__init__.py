"""The checks of each request, which `egopipe serve` and the client's local policy both make.

The other files here are links into `client/`. This one gives them egopipe's errors.
"""

from egopipe.base.errors import InputError as Refused
from egopipe.base.errors import suggest

__all__ = ["Refused", "suggest"]
