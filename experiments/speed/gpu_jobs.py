"""The jobs of `experiments.speed.gpu`. Each compiles, and returns the function that measures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.speed import steps
from experiments.speed.processes import measure_seconds
from experiments.speed.whole_fit import Fit
from jaxft.config import Precision

Figures = dict[str, Any]
Measure = Callable[[], Figures]
Job = Callable[[], Measure]

STEP_REPEATS = 5
PARITY_TOLERANCE = 1e-4
# Of the whole gradient's norm.
GRADIENT_TOLERANCE = 0.1


def write_checkpoints(directory: Path) -> tuple[Path, Path]:
    """Write random weights at the official size, and `mini`, as files that `tabpfn` loads."""
    from convert.random_checkpoint import write_random_checkpoint
    from convert.to_torch import write_checkpoint
    from jaxft import load_model

    write_checkpoint(load_model("mini"), directory / "mini.ckpt")
    return write_random_checkpoint(directory / "random.ckpt"), directory / "mini.ckpt"


def make_workload(checkpoint: Path, shape: str, episode_count: int) -> steps.Workload:
    row_count, feature_count = map(int, shape.split("x"))
    return steps.Workload(
        checkpoint, "tabpfn_v2", row_count, feature_count, episode_count, STEP_REPEATS
    )


def prepare_parity(*checkpoints: Path) -> Measure:
    """The largest difference between logits on this device and those of `tabpfn` on the CPU."""
    from convert.check_parity import compute_logit_errors
    from jaxft import load_model, runtime

    runtime.configure_runtime()
    errors = {
        path.stem: max(compute_logit_errors(load_model(path), path).values())
        for path in checkpoints
    }
    return partial(_check_errors, errors, PARITY_TOLERANCE, device=runtime.describe_device())


def prepare_gradient_error() -> Measure:
    """The relative error of `mini`'s gradient in bfloat16, with and without fused attention."""
    import jax
    import optax

    from jaxft import ComputeConfig, Episode, compute_episode_loss, configure_runtime, load_model
    from jaxft.models.base import Params, jit_highest_precision

    configure_runtime()
    model = load_model("mini")
    workload = steps.Workload(Path(), "tabpfn_v2", 640, 14, 4, 0)
    _, [batch] = steps.make_batches(workload, step_count=1)
    # Padding of whole tiles and of parts of tiles, in both rows and columns.
    batch = batch._replace(
        context_rows=np.array([512, 500, 300, 70], np.int32),
        features=np.array([14, 9, 14, 4], np.int32),
    )

    @jit_highest_precision
    def compute_gradient(compute_config: ComputeConfig, params: Params, batch: Episode) -> Params:
        loss_fn = partial(compute_episode_loss, model.replace(compute_config=compute_config))
        compute_losses = jax.vmap(loss_fn, (None, 0))
        return jax.grad(lambda params: compute_losses(params, batch).mean())(params)

    expected = compute_gradient(ComputeConfig(scan_layers=True), model.params, batch)
    errors = {}
    for kernel in (None, "cudnn" if jax.default_backend() == "gpu" else "xla"):
        compute_config = ComputeConfig(
            compute_dtype="bfloat16", scan_layers=True, attention_implementation=kernel
        )
        difference = optax.tree.sub(compute_gradient(compute_config, model.params, batch), expected)
        errors[kernel or "unfused"] = float(optax.tree.norm(difference) / optax.tree.norm(expected))
    return partial(_check_errors, errors, GRADIENT_TOLERANCE)


def prepare_jaxft_step(workload: steps.Workload, precision: Precision) -> Measure:
    run_steps, compute_config, batches = steps.make_jaxft_step(
        workload, precision, steps.MAX_STEPS_PER_TIMING
    )
    return _prepare_timing(run_steps, batches, compute_config=repr(compute_config))


def prepare_torch_step(workload: steps.Workload, *, compiled: bool) -> Measure:
    import torch

    from convert.torch_trainer import TorchTrainer

    trainer = TorchTrainer(
        workload.checkpoint,
        steps.HYPERPARAMETERS,
        device="cuda" if torch.cuda.is_available() else "cpu",
        precision="bfloat16",
        batched=True,
        compiled=compiled,
    )
    batches = steps.make_unpadded_batches(workload, steps.MAX_STEPS_PER_TIMING)
    measure = _prepare_timing(lambda batches: [trainer.step(*batch) for batch in batches], batches)
    torch.cuda.empty_cache()
    return measure


def prepare_whole_fit(fit: Fit, tool: str) -> Measure:
    """A whole process that fine-tunes and predicts. The first run fills the caches."""
    fit.measure(tool)
    return lambda: dict(zip(("seconds", "log_loss"), fit.measure(tool), strict=True))


def _prepare_timing(
    run_steps: Callable[[list], list[float]], batches: list, **figures: str
) -> Measure:
    # The loss shows that both sides do the same work.
    loss = run_steps(batches)[-1]

    def measure() -> Figures:
        timings = [measure_seconds(lambda: run_steps(batches))[0] for _ in range(STEP_REPEATS)]
        return {
            "milliseconds": 1e3 * float(np.median(timings)) / len(batches),
            "loss": loss,
        } | figures

    return measure


def _check_errors(errors: dict[str, float], tolerance: float, **figures: str) -> Figures:
    is_accurate = all(error <= tolerance for error in errors.values())
    return errors | figures | ({} if is_accurate else {"error": f"above {tolerance}"})
