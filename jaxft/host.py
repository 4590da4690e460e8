"""Context managers that stop dependencies from changing the host program's global state."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserve_logging() -> Iterator[None]:
    """Keep the root logger free of handlers, so that the host's `basicConfig` still works.

    Grain and Orbax log through Abseil, which adds a handler whenever the root logger has none.
    """
    fallback = None if logging.root.handlers else logging.lastResort
    if fallback:
        logging.root.addHandler(fallback)
    try:
        yield
    finally:
        if fallback:
            logging.root.removeHandler(fallback)


@contextmanager
def preserve_host_state() -> Iterator[None]:
    """Preserve the root logger and the state of `random`, around an import that changes them."""
    random_state = random.getstate()
    try:
        with preserve_logging():
            yield
    finally:
        random.setstate(random_state)
