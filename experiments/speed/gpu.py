"""`python -m experiments.speed.gpu`"""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from experiments.speed import gpu_jobs
from experiments.speed.gpu_jobs import Figures, Job
from experiments.speed.processes import make_random_frame, run_in_subprocess
from experiments.speed.whole_fit import TableSpec, prepare_fit
from jaxft.cli import run_command


@dataclass(frozen=True)
class Options:
    """Check parity and bfloat16 on a GPU, and time the train step and a fit beside PyTorch."""

    out: Path = Path("gpu-check.json")
    shapes: tuple[str, ...] = ("250x13", "1000x20")
    """Rows x features of an episode. A fifth of the rows are queries."""
    episodes: int = 4
    """Episodes in a step."""
    timeout: float = 180
    """Seconds in which every job must have compiled."""


def make_jobs(options: Options, directory: Path) -> dict[str, Job]:
    checkpoint, mini_checkpoint = run_in_subprocess(gpu_jobs.write_checkpoints, directory)
    jobs: dict[str, Job] = {
        "parity": partial(gpu_jobs.prepare_parity, checkpoint, mini_checkpoint),
        "gradient error": gpu_jobs.prepare_gradient_error,
    }
    for shape in options.shapes:
        workload = gpu_jobs.make_workload(checkpoint, shape, options.episodes)
        for precision in ("float32", "bfloat16"):
            jobs[f"step {shape} jaxft {precision}"] = partial(
                gpu_jobs.prepare_jaxft_step, workload, precision
            )
        for mode in ("eager", "compiled"):
            jobs[f"step {shape} PyTorch bfloat16 {mode}"] = partial(
                gpu_jobs.prepare_torch_step, workload, compiled=mode == "compiled"
            )
    fit = prepare_fit(
        make_random_frame(460, 14, 2), TableSpec(460), "mini", directory, is_tuned=True
    )
    for tool in ("jaxft", "tabpfn"):
        jobs[f"fit {tool}"] = partial(gpu_jobs.prepare_whole_fit, fit, tool)
    return jobs


def run_jobs(
    jobs: Mapping[str, Job],
    timeout: float,
    report: Callable[[str, Figures], object],
    *,
    measure_timeout: float = 120,
) -> None:
    """Prepare all jobs at once, each in its own process, and then measure them one at a time."""
    context = multiprocessing.get_context("spawn")
    workers = {}
    for name, job in jobs.items():
        connection, child_connection = context.Pipe()
        process = context.Process(target=_serve_job, args=(job, child_connection), daemon=True)
        process.start()
        child_connection.close()
        workers[name] = process, connection

    deadline = time.monotonic() + timeout
    prepared = {
        name: _receive_figures(connection, deadline - time.monotonic())
        for name, (_, connection) in workers.items()
    }
    for name, (process, _) in workers.items():
        if "error" in prepared[name]:
            _kill_process_tree(process.pid)
    for name, (process, connection) in workers.items():
        figures = prepared[name]
        if "error" not in figures:
            connection.send("measure")
            figures |= _receive_figures(connection, measure_timeout)
            _kill_process_tree(process.pid)
        report(name, figures)


def _serve_job(job: Job, connection: Connection) -> None:
    try:
        started = time.perf_counter()
        measure = job()
        connection.send({"prepare_seconds": time.perf_counter() - started})
        connection.recv()
        connection.send(measure())
    except Exception as error:
        connection.send({"error": repr(error), "output": str(getattr(error, "output", ""))[-1000:]})
        raise


def _kill_process_tree(pid: int | None) -> None:
    """A job's child processes would otherwise disturb the timing of the next job."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _receive_figures(connection: Any, timeout: float) -> Figures:
    try:
        return connection.recv() if connection.poll(max(0, timeout)) else {"error": "timeout"}
    except EOFError:
        return {"error": "the process exited"}


def check_gpu(options: Options) -> None:
    results: dict[str, Figures] = {
        "versions": {name: version(name) for name in ("jax", "torch", "tabpfn")}
    }

    def report(name: str, figures: Figures) -> None:
        results[name] = figures
        print(name, figures, flush=True)
        options.out.write_text(json.dumps(results, indent=2))

    with TemporaryDirectory() as directory:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(directory, "cache"))
        run_jobs(make_jobs(options, Path(directory)), options.timeout, report)
    if failed := [name for name, figures in results.items() if "error" in figures]:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    run_command(Options, check_gpu)
