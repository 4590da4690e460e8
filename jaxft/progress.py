"""Progress of long loops, which an enclosing phase may display or end at its deadline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

# Receives a loop's description, its completed items and its total. It may raise, to end the loop.
Listener = Callable[[str, int, int], object]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def track_progress[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield `items`, and report to the current listener before each and after the last."""
    listener = _listener.get()
    if listener is None:
        yield from items
        return
    for index, item in enumerate(items):
        listener(description, index, len(items))
        yield item
    listener(description, len(items), len(items))


@contextmanager
def listen_to_progress(listener: Listener) -> Iterator[None]:
    """Send the reports of `track_progress` in this thread to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
