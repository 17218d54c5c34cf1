import signal
import subprocess
import sys

HUNG_STEP = """
import ctypes
from egopipe.training import stopping

stopping.SECONDS_TO_END_A_STEP = 0.2
with stopping.stop_on_signals(stop_with_parent=False):
    # Like a hung CUDA call, locking a held mutex never returns to Python.
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    print("hanging", flush=True)
    libc.pthread_mutex_lock(mutex)
"""


def test_a_hung_step_does_not_outlive_its_cancellation():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HUNG_STEP], **pipes) as process:
        try:
            assert process.stdout.readline() == "hanging\n"
            process.send_signal(signal.SIGTERM)
            _, printed = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 1
    assert "Exiting without saving" in printed
