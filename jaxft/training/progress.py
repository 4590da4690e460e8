"""Progress reporting, on standard error and to the user's callback."""

import math
import pkgutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.status import Status

from jaxft.errors import InputError, format_option
from jaxft.progress import listen_to_progress
from jaxft.training.checkpointing import StepMetrics
from jaxft.training.loop import TrainingConfig

# The interval between progress lines when standard error is not a terminal.
LOG_INTERVAL_SECONDS = 10
# A shorter phase shows no estimate.
MIN_PHASE_SECONDS = 2

Callback = Callable[[dict[str, float]], object]


class DeadlineExceededError(Exception):
    """A phase has reached its deadline."""


class ProgressDisplay:
    """Writes to standard error if `verbose`. `callback` is a function or its import path."""

    def __init__(self, *, verbose: bool, callback: Callback | str | None = None) -> None:
        self._callback = _resolve_callback(callback)
        self._console = Console(stderr=True, quiet=not verbose, markup=False, highlight=False)

    def log(self, message: str) -> None:
        """Print one line."""
        _print_line(self._console, message)

    @contextmanager
    def show_phase(
        self, name: str, *, announce: bool = False, deadline: float = math.inf
    ) -> Iterator[None]:
        """Show the progress of the loops in a phase, once it has taken `MIN_PHASE_SECONDS`.

        Args:
            name: Starts each line.
            announce: Whether to show `name` at once.
            deadline: The value of `time.monotonic` after which the next item of a loop raises
                `DeadlineExceededError`.
        """
        with ExitStack() as stack:
            phase = _Phase(self._console, name, deadline, stack)
            if announce:
                phase.show_line(name)
            stack.enter_context(listen_to_progress(phase.on_progress))
            yield

    @contextmanager
    def show_training(self, config: TrainingConfig) -> Iterator[TrainingProgress]:
        """Show a progress bar, and yield the callbacks that update it."""
        console = self._console
        is_shown = (console.is_interactive or console.is_jupyter) and not console.quiet
        columns = BarColumn(20), TextColumn("{task.description}")
        with Progress(*columns, console=console, transient=True, disable=not is_shown) as bar:
            yield TrainingProgress(bar, config, self._callback)


class _Phase:
    def __init__(self, console: Console, name: str, deadline: float, stack: ExitStack) -> None:
        self._console = console
        self._name = name
        self._deadline = deadline
        self._stack = stack
        self._status: Status | None = None
        self._next_line_time = time.monotonic() + MIN_PHASE_SECONDS
        # By description, outermost first.
        self._loop_start_times: dict[str, float] = {}

    def on_progress(self, description: str, completed_count: int, total: int) -> None:
        now = time.monotonic()
        if completed_count == total:
            self._loop_start_times.pop(description, None)
            return
        if now >= self._deadline:
            raise DeadlineExceededError
        if total == 1:
            return
        # The first item is excluded, because it includes compilation or the start of processes.
        if completed_count <= 1:
            self._loop_start_times[description] = now
        elif description == next(iter(self._loop_start_times)) and now >= self._next_line_time:
            seconds_per_item = (now - self._loop_start_times[description]) / (completed_count - 1)
            seconds = seconds_per_item * (total - completed_count)
            self.show_line(
                f"{self._name}: {description} {completed_count}/{total}  {_format_eta(seconds)}"
            )
            self._next_line_time = now + (0 if self._status else LOG_INTERVAL_SECONDS)

    def show_line(self, line: str) -> None:
        if self._console.is_interactive:
            self._status = self._status or self._stack.enter_context(self._console.status(line))
            self._status.update(line)
        else:
            _print_line(self._console, line)


class TrainingProgress:
    """The `on_start` and `on_step` callbacks of `run_training`."""

    def __init__(self, bar: Progress, config: TrainingConfig, callback: Callback) -> None:
        self._bar = bar
        self._task = bar.add_task("Compiling", total=None)
        self._config = config
        self._callback = callback
        self._validation_losses: list[float] = []
        self._first_step_seconds = 0.0
        self._start_seconds = 0.0
        self._next_log_seconds = 0.0

    def on_start(self, history: Sequence[StepMetrics]) -> None:
        """Initialize the estimates from the `history` before this process's first step."""
        if history[-1].step:
            _print_line(self._bar.console, f"Resuming at step {history[-1].step}.")
            self._first_step_seconds = history[1].seconds
        self._start_seconds = history[-1].seconds
        losses = (record.validation_loss for record in history)
        self._validation_losses = [loss for loss in losses if loss is not None]

    def on_step(self, record: StepMetrics) -> None:
        """Pass `record` to the callback, and update the progress bar."""
        self._callback({key: value for key, value in record._asdict().items() if value is not None})
        if record.step and record.validation_loss is not None:
            self._validation_losses.append(record.validation_loss)
        if record.step < 2:
            self._first_step_seconds = record.seconds
            return
        remaining_seconds = self._estimate_remaining_seconds(record)
        step_limit = self._get_step_limit(record.step)
        total = f"/{step_limit}" if step_limit else ""
        bound = " at most" if self._config.patience and step_limit == self._config.steps else ""
        line = (
            f"step {record.step}{total}  {self._format_losses(record)}  "
            f"{_format_eta(remaining_seconds)}{bound}"
        )
        end_seconds = record.seconds + remaining_seconds
        self._bar.update(self._task, description=line, completed=record.seconds, total=end_seconds)
        if self._bar.disable and record.seconds >= self._next_log_seconds:
            _print_line(self._bar.console, line)
            self._next_log_seconds = record.seconds + LOG_INTERVAL_SECONDS

    def _get_step_limit(self, step: int) -> int | None:
        """Until `planned_steps`, no extension is expected."""
        planned_steps = self._config.planned_steps
        return planned_steps if planned_steps and step <= planned_steps else self._config.steps

    def _format_losses(self, record: StepMetrics) -> str:
        if not self._validation_losses:
            return f"training loss {record.train_loss or 0:.4f}"
        untuned, *tuned = self._validation_losses
        latest = f"{tuned[-1]:.4f}" if tuned else "pending"
        return f"validation {latest} (untuned {untuned:.4f})"

    def _estimate_remaining_seconds(self, record: StepMetrics) -> float:
        estimates = []
        if step_limit := self._get_step_limit(record.step):
            # The first step is excluded, because it includes compilation.
            seconds_per_step = (record.seconds - self._first_step_seconds) / (record.step - 1)
            estimates.append(seconds_per_step * (step_limit - record.step))
        if self._config.time_limit:
            estimates.append(self._start_seconds + self._config.time_limit - record.seconds)
        return max(0.0, min(estimates, default=0.0))


def _format_eta(seconds: float) -> str:
    return f"ETA {timedelta(seconds=round(seconds))}"


def _print_line(console: Console, message: str) -> None:
    console.print(message, soft_wrap=True, emoji=False)


def _resolve_callback(callback: Callback | str | None) -> Callback:
    if callback is None:
        return lambda _: None
    try:
        function = pkgutil.resolve_name(callback) if isinstance(callback, str) else callback
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {format_option('callback', callback)}: {error}") from error
    if not callable(function):
        raise InputError(
            f"{format_option('callback')} must be a function or its name, not {callback!r}."
        )
    return function
