"""Give egopipe's own child processes the null device's stand-ins. Python imports this module as it starts.

The statistics' child and the simulators' workers must stay without torch.
"""

import sys

_IS_COMMAND = sys.orig_argv[1:3] == ["-m", "egopipe"] and "normstats" not in sys.orig_argv

if _IS_COMMAND or "egopipe.policy.compiling" in sys.orig_argv:
    from tests.null_gpu import stand_ins

    stand_ins.install()
