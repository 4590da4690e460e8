"""Time the train step: forward pass, gradients, clipping and optimizer."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from experiments.speed.processes import (
    get_peak_gigabytes,
    make_random_rows,
    measure_seconds,
    run_in_subprocess,
)
from jaxft.config import Precision

if TYPE_CHECKING:
    from jaxft import ComputeConfig, Episode
    from jaxft.data.episodes import EpisodeShape

LEARNING_RATE = 1e-5
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
HYPERPARAMETERS = LEARNING_RATE, WEIGHT_DECAY, MAX_GRADIENT_NORM
# Small episodes are timed over several steps, up to this many values in total.
VALUES_PER_TIMING = 20_000
MAX_STEPS_PER_TIMING = 5
# Batching helps PyTorch least on large episodes, so a batched variant this much slower is dropped.
MAX_SLOWDOWN = 1.15
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}

# Takes a step for each batch, and returns the losses.
RunSteps = Callable[[list], list[float]]


class Workload(NamedTuple):
    checkpoint: Path
    backbone: str
    row_count: int
    feature_count: int
    batch_size: int
    repeat_count: int

    @property
    def step_count(self) -> int:
        value_count = self.row_count * self.feature_count
        return int(np.clip(VALUES_PER_TIMING // value_count, 1, MAX_STEPS_PER_TIMING))


class TorchVariant(NamedTuple):
    precision: str
    batched: bool
    compiled: bool

    def __str__(self) -> str:
        batching = "batched" if self.batched else "sequential"
        return f"PyTorch {self.precision}, {batching}, {'compiled' if self.compiled else 'eager'}"


class Timing(NamedTuple):
    seconds: float
    first_step_seconds: float
    loss: float
    gigabytes: float


def benchmark_steps(
    checkpoint: Path,
    shapes: Sequence[str],
    batch_size: int,
    repeat_count: int,
    *,
    include_bfloat16: bool,
    include_torch: bool,
    include_compiled: bool,
) -> None:
    """Print the step's time and memory for each of `shapes`, which are like "460x8"."""
    precisions = ("float32", "bfloat16") if include_bfloat16 else ("float32",)
    variants = []
    if include_torch:
        compiled = (False, True) if include_compiled else (False,)
        variants = [TorchVariant(*v) for v in product(precisions, (False, True), compiled)]
    backbone = run_in_subprocess(_read_backbone_name, checkpoint)
    for shape in shapes:
        row_count, feature_count = map(int, shape.split("x"))
        workload = Workload(
            checkpoint, backbone, row_count, feature_count, batch_size, repeat_count
        )
        print(f"\nA step of {batch_size} episodes, {row_count} rows x {feature_count} features")
        jaxft_timings = {}
        for precision in precisions:
            jaxft_timings[precision] = run_in_subprocess(_time_jaxft, workload, precision)
            _print_timing(f"jaxft {precision}", jaxft_timings[precision])
        if torch_timings := _time_torch_variants(workload, variants, jaxft_timings["float32"].loss):
            variants = _compare_timings(jaxft_timings, torch_timings)


def make_jaxft_step(
    workload: Workload, precision: Precision, step_count: int
) -> tuple[RunSteps, ComputeConfig, list[Episode]]:
    """Return the train step that a fit would use, its compute config, and `step_count` batches."""
    from jaxft import configure_runtime, load_model
    from jaxft.config import Recipe
    from jaxft.data.table import pad_to_shape
    from jaxft.training.planning import choose_compute_config, make_episode_step

    configure_runtime()
    model = load_model(workload.checkpoint)
    shape, batches = make_batches(workload, step_count)
    # The episodes are made without the backbone, so that PyTorch gets the same values.
    padded_count = model.backbone.get_padded_feature_count(workload.feature_count)
    batches = [
        batch._replace(
            x_context=pad_to_shape(batch.x_context, *batch.x_context.shape[:2], padded_count),
            x_query=pad_to_shape(batch.x_query, *batch.x_query.shape[:2], padded_count),
        )
        for batch in batches
    ]
    recipe = Recipe(
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        max_gradient_norm=MAX_GRADIENT_NORM,
        steps=0,
        patience=0,
        episodes_per_step=workload.batch_size,
        precision=precision,
    )
    compute_config = choose_compute_config(model.backbone, shape, recipe)
    train_step = make_episode_step(model, compute_config, recipe)
    state = train_step.init_state()

    def run_steps(batches: list[Episode]) -> list[float]:
        nonlocal state
        state, losses = train_step.run_steps(state, batches)
        return losses

    return run_steps, compute_config, batches


def make_batches(workload: Workload, step_count: int) -> tuple[EpisodeShape, list[Episode]]:
    """Return the episodes' shape, and `step_count` batches from a random table."""
    from jaxft.data.episodes import Episodes, EpisodeShape
    from jaxft.data.table import Table
    from jaxft.generators.base import TableSampler

    shape = EpisodeShape(
        row_count=workload.row_count, feature_count=workload.feature_count, class_count=10
    )
    x, y = make_random_rows(workload.row_count, workload.feature_count)
    sampler = TableSampler((Table(x, y, np.zeros(workload.feature_count, bool)),))
    dataset = Episodes(sampler, shape, seed=0).to_dataset(workload.batch_size)
    return shape, list(dataset[:step_count])


def make_unpadded_batches(workload: Workload, step_count: int) -> list[tuple[np.ndarray, ...]]:
    """Return the batches of `make_batches` for PyTorch: plain tuples, without padding."""
    shape, batches = make_batches(workload, step_count)
    context = np.s_[:, : shape.context_row_count]
    queries = np.s_[:, : shape.query_row_count]
    return [
        (b.x_context[context], b.y_context[context], b.x_query[queries], b.y_query[queries])
        for b in batches
    ]


def _read_backbone_name(checkpoint: Path) -> str:
    from jaxft import load_model

    return load_model(checkpoint).backbone.name


def _time_jaxft(workload: Workload, precision: Precision) -> Timing:
    import jax

    run_steps, _, batches = make_jaxft_step(workload, precision, workload.step_count)
    timing = _time_steps(run_steps, batches, workload.repeat_count)
    if memory_stats := jax.devices()[0].memory_stats():
        return timing._replace(gigabytes=memory_stats["peak_bytes_in_use"] / 1e9)
    return timing


def _time_torch_variants(
    workload: Workload, variants: Sequence[TorchVariant], expected_loss: float
) -> dict[TorchVariant, Timing]:
    batches = run_in_subprocess(make_unpadded_batches, workload, workload.step_count)
    timings = {}
    for variant in variants:
        timing = run_in_subprocess(_time_torch, workload, variant, batches)
        if timing is None:
            print(f"  {variant} is out of memory", flush=True)
            continue
        _print_timing(str(variant), timing)
        if abs(timing.loss - expected_loss) > LOSS_TOLERANCE[variant.precision]:
            raise AssertionError(f"{variant} has loss {timing.loss}, but jaxft {expected_loss}.")
        timings[variant] = timing
    return timings


def _time_torch(workload: Workload, variant: TorchVariant, batches: list[tuple]) -> Timing | None:
    import torch

    from convert.torch_trainer import TorchTrainer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = TorchTrainer(
        workload.checkpoint,
        HYPERPARAMETERS,
        backbone=workload.backbone,
        device=device,
        precision=variant.precision,
        batched=variant.batched,
        compiled=variant.compiled,
    )

    def run_steps(batches: list[tuple]) -> list[float]:
        return [trainer.step(*batch) for batch in batches]

    try:
        timing = _time_steps(run_steps, batches, workload.repeat_count)
    except torch.OutOfMemoryError:
        return None
    if device == "cuda":
        return timing._replace(gigabytes=torch.cuda.max_memory_allocated() / 1e9)
    return timing


def _time_steps(run_steps: RunSteps, batches: list, repeat_count: int) -> Timing:
    """Return the fastest repeat, after a first step that compiles."""
    first_step_seconds, losses = measure_seconds(lambda: run_steps(batches[:1]))
    step_seconds = []
    for _ in range(repeat_count):
        seconds, losses = measure_seconds(lambda: run_steps(batches))
        step_seconds.append(seconds / len(batches))
    fastest = min(step_seconds, default=first_step_seconds)
    return Timing(fastest, first_step_seconds, losses[-1], get_peak_gigabytes())


def _print_timing(name: str, timing: Timing) -> None:
    print(
        f"  {name:<42}{timing.seconds:8.3f} s  {timing.gigabytes:5.2f} GB  "
        f"first step {timing.first_step_seconds:.0f} s",
        flush=True,
    )


def _compare_timings(
    jaxft_timings: dict[str, Timing], torch_timings: dict[TorchVariant, Timing]
) -> list[TorchVariant]:
    """Print the ratios, and return the variants to time on the next shape."""
    fastest = {
        precision: min(t for variant, t in torch_timings.items() if variant.precision == precision)
        for precision in jaxft_timings
    }
    jaxft_float32 = jaxft_timings["float32"]
    torch_float32 = fastest["float32"]
    overall_speedup = min(fastest.values()).seconds / min(jaxft_timings.values()).seconds
    print(
        f"  Speed-up: {torch_float32.seconds / jaxft_float32.seconds:.2f}x in float32, with "
        f"{jaxft_float32.gigabytes / torch_float32.gigabytes:.2f}x the memory; "
        f"{overall_speedup:.2f}x between the fastest of each"
    )
    return [
        variant
        for variant, timing in torch_timings.items()
        if not variant.batched or timing.seconds < MAX_SLOWDOWN * fastest[variant.precision].seconds
    ]
