"""Interrupts reach the program, wherever it is when they arrive."""

import signal
import subprocess
import sys

import pytest

from fedsweep.signals import interruptible
from tests.support import FEDSWEEP

SIGNAL_IN_A_FINALIZER = """
import signal, sys, time
from fedsweep.signals import interruptible

number = getattr(signal, sys.argv[1])
# A shell's background job ignores Ctrl-C, so there the lost signal itself must be repeated.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

class Task:
    def __del__(self):
        signal.raise_signal(number)

try:
    with interruptible(), interruptible():
        Task()
        for _ in range(3000):
            time.sleep(0.01)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_that_arrives_in_a_finalizer_still_interrupts(name):
    command = [FEDSWEEP[0], "-c", SIGNAL_IN_A_FINALIZER, name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


def test_other_errors_in_finalizers_are_still_reported(monkeypatch):
    class Broken:
        def __del__(self):
            raise ValueError

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with interruptible():
        Broken()
    assert [error.exc_type for error in reported] == [ValueError]
    assert sys.unraisablehook == reported.append


def test_only_the_first_termination_signal_of_each_block_interrupts():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        for _ in range(2):
            with interruptible():
                with pytest.raises(KeyboardInterrupt):
                    signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
