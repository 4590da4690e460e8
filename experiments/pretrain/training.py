"""Pre-training with the library's train step and loop, under Muon."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

import jaxft
from experiments.pretrain.curriculum import SHAPES, STEPS_PER_CALL, BatchShape, Curriculum
from experiments.pretrain.network import STACKS, JointEpisode, compute_joint_loss
from jaxft.data.episodes import iterate_dataset
from jaxft.models.base import Params
from jaxft.training.checkpointing import Checkpoint, StepMetrics

WARMUP_STEPS = 100
# Of the steps, over which the learning rate falls linearly to zero.
DECAY_FRACTION = 0.8
# As many consecutive non-finite steps as a call has mean divergence.
MAX_SKIPPED_STEPS = STEPS_PER_CALL - 1

ShapedBatch = tuple[BatchShape, JointEpisode]


class Muon(NamedTuple):
    """Muon for the blocks' stacked kernels, and Adam for the other parameters."""

    muon_learning_rate: float
    adam_learning_rate: float
    # It acts on the delta from the initial weights, and so preserves their structure.
    weight_decay: float
    step_count: int

    def make_optimizer(self, params: Params) -> optax.GradientTransformation:
        """The hyperparameters are state, so runs that differ only in them share compiled steps."""
        make_muon = optax.inject_hyperparams(partial(_make_muon, list(params)))
        values = {name: float(value) for name, value in self._asdict().items()}
        return jaxft.optimize_delta(make_muon(**values))


def _make_muon(
    names: list[str],
    muon_learning_rate: float,
    adam_learning_rate: float,
    weight_decay: float,
    step_count: float,
) -> optax.GradientTransformation:
    def get_scale(step: ArrayLike) -> Array:
        step = jnp.asarray(step)
        decay = (1 - step / step_count) / DECAY_FRACTION
        return jnp.minimum(1, jnp.minimum((step + 1) / WARMUP_STEPS, decay))

    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    dimensions: PyTree = {name: stacked if name in STACKS else None for name in names}
    muon = optax.contrib.muon(
        muon_learning_rate,
        weight_decay=weight_decay,
        adam_learning_rate=adam_learning_rate,
        adam_b2=0.99,
        muon_weight_dimension_numbers=dimensions,
    )
    return optax.chain(optax.clip_by_global_norm(1), muon, optax.scale_by_schedule(get_scale))


class StepBatches:
    """Maps a step's index to its batch, and prefetches the calls that follow.

    The batches of a call come from one random stream. The loop's workers take steps in turn, so
    each would sample the whole call; the workers of this class take calls in turn instead.
    """

    def __init__(self, curriculum: Curriculum, worker_count: int) -> None:
        self._calls = grain.MapDataset.range(curriculum.call_count).map(curriculum)
        self._worker_count = worker_count
        self._lock = threading.Lock()
        self._iterator: grain.DatasetIterator | None = None
        self._current: dict[int, ShapedBatch] = {}

    def __call__(self, index: int) -> ShapedBatch:
        call, position = divmod(index, STEPS_PER_CALL)
        with self._lock:
            if call not in self._current:
                self._current = {call: next(self._seek_call(call))}
            shape, batches = self._current[call]
        return shape, jax.tree.map(lambda array: array[position], batches)

    def close(self) -> None:
        """Stop the workers."""
        with self._lock:
            if self._iterator is not None:
                self._iterator.close()

    def _seek_call(self, call: int) -> grain.DatasetIterator:
        if self._iterator is not None:
            if call - 1 in self._current:
                return self._iterator
            self._iterator.close()
        self._iterator = iterate_dataset(self._calls, call, self._worker_count)
        return self._iterator


class PrecompiledStep:
    """A `FusedTrainStep` that compiles for all the shapes of the curriculum in parallel."""

    max_steps = STEPS_PER_CALL

    def __init__(self, train_step: jaxft.FusedTrainStep, curriculum: Curriculum) -> None:
        self._train_step = train_step
        self._compilations: dict[BatchShape, Future] = {}
        self.last_losses: list[float] = []
        state = train_step.init_state()
        # Trace in this thread and compile in others, as XLA releases the GIL.
        pool = ThreadPoolExecutor()
        for shape in sorted(SHAPES):
            example = curriculum.sample_episode(shape, np.random.default_rng(0))
            batch = _broadcast_example(example, curriculum.batch_factor * shape.batch_size)
            self._compilations[shape] = pool.submit(train_step.lower(state, batch).compile)
        pool.shutdown(wait=False)

    def run_steps(
        self, state: jaxft.TrainState, batches: Sequence[ShapedBatch]
    ) -> tuple[jaxft.TrainState, list[float]]:
        """The batches have one shape, as the loop ends a call at each multiple of `max_steps`."""
        shapes, episodes = zip(*batches, strict=True)
        # After this, the call finds its executable in JAX's cache.
        self._compilations[shapes[0]].result()
        state, self.last_losses = self._train_step.run_steps(state, episodes)
        return state, self.last_losses


def run_pretraining(
    curriculum: Curriculum,
    initial_params: Params,
    muon: Muon,
    compute_config: jaxft.ComputeConfig,
    checkpointer: jaxft.Checkpointer,
    *,
    time_limit: float,
    worker_count: int,
    on_step: Callable[[StepMetrics], object],
    should_stop: Callable[[], bool],
) -> jaxft.TrainState:
    """Resume from `checkpointer`, and train until the last step, `time_limit` or `should_stop`."""
    fused_step = jaxft.FusedTrainStep(
        partial(compute_joint_loss, curriculum.config, compute_config),
        muon.make_optimizer(initial_params),
        initial_params,
        # Every batch size is even.
        batch_size=2,
        max_steps=STEPS_PER_CALL,
    )
    train_step = PrecompiledStep(fused_step, curriculum)
    config = jaxft.TrainingConfig(
        steps=muon.step_count,
        time_limit=time_limit,
        # Nothing is validated, but any other interval would split calls.
        validate_every=STEPS_PER_CALL,
        max_skipped_steps=MAX_SKIPPED_STEPS,
    )
    with closing(StepBatches(curriculum, worker_count)) as get_batch:
        result = jaxft.run_training(
            train_step,
            fused_step.init_state(),
            grain.MapDataset.range(muon.step_count).map(get_batch),
            config,
            checkpointer=checkpointer,
            on_step=on_step,
            should_stop=should_stop,
        )
    step = int(result.state.step)
    if result.stop_reason == jaxft.StopReason.STEPS:
        # A repeated command then trains nothing.
        checkpointer.save(Checkpoint(result.state, result.history, None))
    # The loop also reports a skipped last step, which is harmless at a learning rate near zero.
    if result.stop_reason == jaxft.StopReason.DIVERGED and not (
        step == muon.step_count and math.isfinite(train_step.last_losses[0])
    ):
        raise jaxft.InputError(
            f"The loss diverged at step {step}. Lower --muon-learning-rate and "
            "--adam-learning-rate."
        )
    return result.state


def _broadcast_example(example: JointEpisode, batch_size: int) -> JointEpisode:
    return jax.tree.map(lambda array: np.broadcast_to(array, (batch_size, *array.shape)), example)
