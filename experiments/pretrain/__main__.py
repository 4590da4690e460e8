"""`python -m experiments.pretrain`"""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

import jaxft
from experiments.pretrain.curriculum import STEPS_PER_CALL, Curriculum
from experiments.pretrain.initial_weights import grow_joint_weights
from experiments.pretrain.network import JointConfig, split_by_task, stack_params
from experiments.pretrain.training import Muon, run_pretraining
from jaxft.checkpoints.shared_trunk import write_shared_trunk
from jaxft.cli import run_command
from jaxft.errors import check_positive
from jaxft.models.tabpfn_v2 import TabPFNv2Config
from jaxft.signals import defer_sigint
from jaxft.training.checkpointing import StepMetrics
from jaxft.training.planning import choose_fastest_config

STEPS_PER_LINE = 200
# Options that change no weight.
RUNTIME_OPTIONS = ("out", "minutes", "workers")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Pre-train on synthetic tables. The same command resumes where it stopped."""

    out: Path
    """The directory for the checkpoints, and for step-N.safetensors whenever training stops."""
    initial: str = "mini"
    """The classifier and regressor to start from. They grow to `width` and `layers`."""
    steps: int = 2800
    batch_factor: int = 1
    """Multiplies the tables in a step, which are 2 to 8. A GPU needs more."""
    width: int = 128
    heads: int = 4
    layers: int = 8
    muon_learning_rate: float = 2e-3
    adam_learning_rate: float = 8e-4
    weight_decay: float = 0.03
    seed: int = 0
    minutes: float = math.inf
    """Stop after training for this long."""
    workers: int = 0
    """Processes that sample tables. A GPU needs many."""


def train(options: Options) -> None:
    check_positive(options, allow_zero=("seed", "workers", "weight_decay"))
    started = time.monotonic()
    jaxft.configure_runtime()
    classifier = TabPFNv2Config(
        embed_dim=options.width, num_heads=options.heads, num_layers=options.layers
    )
    config = JointConfig(classifier)
    initial_weights = grow_joint_weights(
        config,
        jaxft.load_model(options.initial, "classification"),
        jaxft.load_model(options.initial, "regression"),
        options.seed,
    )
    call_count = math.ceil(options.steps / STEPS_PER_CALL)
    muon = Muon(
        options.muon_learning_rate,
        options.adam_learning_rate,
        options.weight_decay,
        call_count * STEPS_PER_CALL,
    )
    losses = []

    def report(record: StepMetrics) -> None:
        if record.step == 0:
            return
        losses.append(math.nan if record.train_loss is None else record.train_loss)
        if record.step % STEPS_PER_LINE == 0:
            print(
                f"step {record.step}  loss {np.nanmean(losses):.4f}  "
                f"skipped {np.isnan(losses).sum()}  {time.monotonic() - started:.0f} s",
                flush=True,
            )
            losses.clear()

    checkpointer = jaxft.Checkpointer(options.out / "checkpoints")
    fingerprint = {key: value for key, value in vars(options).items() if key not in RUNTIME_OPTIONS}
    with (
        checkpointer.acquire_lock(),
        checkpointer.bind_fingerprint(fingerprint),
        defer_sigint(print) as interrupt,
    ):
        state = run_pretraining(
            Curriculum(config, call_count, options.seed, options.batch_factor),
            stack_params(config, initial_weights),
            muon,
            choose_fastest_config(classifier, "auto"),
            checkpointer,
            time_limit=60 * options.minutes,
            worker_count=options.workers,
            on_step=report,
            should_stop=interrupt.is_set,
        )
    path = options.out / f"step-{int(state.step)}.safetensors"
    write_shared_trunk(split_by_task(config, jax.device_get(jaxft.get_eval_params(state))), path)
    print(f"The models are in {path}.")
    if interrupt.is_set():
        raise KeyboardInterrupt


if __name__ == "__main__":
    run_command(Options, train)
