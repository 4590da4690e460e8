"""SIGINT handling, so that Ctrl-C stops a run without losing its progress."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPT_MESSAGE = "Stopping, to keep the best model so far. Press Ctrl-C again to quit at once."


def ignore_sigint(*_: object) -> None:
    """Ignore SIGINT in a worker process, which its parent process terminates instead."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def defer_sigint(log: Callable[[str], object]) -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT sets. A second SIGINT raises `KeyboardInterrupt`."""
    interrupt = threading.Event()

    def handle_sigint(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt.set()
        log(INTERRUPT_MESSAGE)

    # Only the main thread may install a handler, and the host program's handler takes precedence.
    should_install = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if should_install:
        signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield interrupt
    finally:
        if should_install:
            signal.signal(signal.SIGINT, signal.default_int_handler)
