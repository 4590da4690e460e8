"""Flag parsing and error handling for every command."""

import atexit
import gc
import sys
import warnings
from collections.abc import Callable

import tyro

from jaxft.errors import IS_COMMAND, InputError

# Importing and tracing allocate millions of long-lived objects. At Python's default threshold, the
# garbage collector scans them repeatedly.
GC_THRESHOLD = 100_000


def run_command[Options](
    options_type: type[Options],
    command: Callable[[Options], None],
    args: list[str] | None = None,
    program_name: str | None = None,
) -> None:
    """Parse `args` (default: `sys.argv`) into the dataclass `options_type`, and call `command`.

    `InputError` and `OSError` print one message and exit with status 2. Ctrl-C exits with 130.
    """
    gc.set_threshold(GC_THRESHOLD)
    # Collecting those objects would delay the exit by a second.
    atexit.register(gc.freeze)
    # On a full disk JAX warns for every compiled function. The command reports that error once.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
    options = tyro.cli(options_type, args=args, prog=program_name)
    try:
        with IS_COMMAND.set(True):
            command(options)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
