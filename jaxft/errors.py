"""`InputError`, `UnusualInputWarning`, and formatting for error messages."""

import shlex
from collections.abc import Iterable
from contextvars import ContextVar

MAX_LISTED_ITEMS = 8
# Set by `run_command`.
IS_COMMAND = ContextVar("is_command", default=False)
FLAG_NAMES = {"random_state": "seed"}


class InputError(ValueError):
    """A problem with the user's data, files or settings. Commands print it and exit with 2."""


class UnusualInputWarning(UserWarning):
    """Rows to predict have unseen categories, or values far outside the training range."""


def format_items(items: Iterable[object]) -> str:
    """Quote and join the first `MAX_LISTED_ITEMS` items, and count the others."""
    quoted = [repr(str(item)) for item in items]
    omitted_count = len(quoted) - MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted[:MAX_LISTED_ITEMS]) + suffix


def check_positive(options: object, allow_zero: Iterable[str] = ()) -> None:
    """Raise `InputError` unless each numeric field is positive, or 0 and named in `allow_zero`."""
    for name, value in vars(options).items():
        if isinstance(value, int | float) and not (
            value > 0 or (value == 0 and name in allow_zero)
        ):
            raise InputError(f"{name} of {type(options).__name__} must be positive, not {value}.")


def format_option(name: str, value: object = None) -> str:
    """Format an option as a flag within a command, and otherwise as a Python argument."""
    if not IS_COMMAND.get():
        return name if value is None else f"{name}={value!r}"
    flag = FLAG_NAMES.get(name, name).replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    values = value if isinstance(value, list | tuple) else [value]
    return f"--{flag} {shlex.join(map(str, values))}"
