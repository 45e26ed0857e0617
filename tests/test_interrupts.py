"""Ctrl-C stops a command wherever it arrives."""

import subprocess
import sys

SCRIPT = """
import signal, time
import kernweave.cli

class Interrupted:
    def __del__(self):
        raise KeyboardInterrupt

def command(*arguments, **options):
    Interrupted()
    try:
        for _ in range(2000):
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("stopped")

signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may be ignoring it
kernweave.cli.app = command
kernweave.cli.main([])
"""


def test_an_interrupt_in_a_finaliser_is_not_lost():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("stopped\n", "")
