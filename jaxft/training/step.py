"""The train step: a pure function of a state and a batch, and its compiled multi-step form."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from jaxft import runtime
from jaxft.models.base import use_highest_precision

Loss = Float[Array, ""]
Losses = Float[Array, " steps"]
# Of the parameters and one example, without a batch axis.
LossFunction = Callable[[PyTree, PyTree], Loss]


class TrainState(NamedTuple):
    """The pytree that a train step takes and returns."""

    # The number of batches seen.
    step: Int[Array, ""]
    params: PyTree
    opt_state: PyTree


TrainStep = Callable[[TrainState, PyTree], tuple[TrainState, dict[str, Array]]]


def init_train_state(params: PyTree, optimizer: optax.GradientTransformation) -> TrainState:
    """Create the state at step 0. It shares no buffer with `params`, so it can be donated."""
    state = TrainState(jnp.zeros((), jnp.int32), params, optimizer.init(params))
    return jax.tree.map(jnp.array, state)


def make_train_step(
    loss_fn: LossFunction, optimizer: optax.GradientTransformation, *, axis_name: str | None = None
) -> TrainStep:
    """Create a pure function `train_step(state, batch) -> (state, metrics)`, ready for `jax.jit`.

    Args:
        loss_fn: `loss_fn(params, example)` gives the scalar loss of one example. The step minimizes
            its mean over the first axis of the arrays in `batch`.
        optimizer: Any Optax transformation.
        axis_name: The mesh axis over which the batch is split, under `jax.shard_map`.

    Returns:
        The step. Its metrics are the scalars `loss`, before the update, and `gradient_norm`. If
        either is not finite, the parameters and the optimizer stay as they were and `loss` is NaN.
    """
    update = optax.with_extra_args_support(optimizer).update

    def train_step(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Array]]:
        def average_over_batch(total: PyTree) -> PyTree:
            batch_size = len(jax.tree.leaves(batch)[0])
            if axis_name is not None:
                batch_size *= jax.lax.axis_size(axis_name)
                total = jax.lax.psum(total, axis_name)
            return optax.tree.scale(1 / batch_size, total)

        with use_highest_precision():
            loss, gradients = average_over_batch(_sum_gradients(loss_fn, state.params, batch))
        # Line searches and Polyak steps need more than the gradients.
        updates, opt_state = update(
            gradients,
            state.opt_state,
            state.params,
            value=loss,
            grad=gradients,
            value_fn=lambda params: average_over_batch(_sum_losses(loss_fn, params, batch)),
        )
        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(loss + gradient_norm)
        params, opt_state = optax.tree.where(
            is_finite,
            (optax.apply_updates(state.params, updates), opt_state),
            (state.params, state.opt_state),
        )
        metrics = {"loss": jnp.where(is_finite, loss, jnp.nan), "gradient_norm": gradient_norm}
        return TrainState(state.step + 1, params, opt_state), metrics

    return train_step


def _sum_losses(loss_fn: LossFunction, params: PyTree, batch: PyTree) -> Loss:
    return jax.vmap(loss_fn, (None, 0))(params, batch).sum()


def _sum_gradients(loss_fn: LossFunction, params: PyTree, batch: PyTree) -> tuple[Loss, PyTree]:
    if runtime.get_device_profile().batch_episodes:
        return jax.value_and_grad(partial(_sum_losses, loss_fn))(params, batch)

    # A CPU is faster on one example at a time, which stays in its cache.
    def add_example(total: PyTree, example: PyTree) -> tuple[PyTree, None]:
        return optax.tree.add(total, jax.value_and_grad(loss_fn)(params, example)), None

    zeros: PyTree = (0.0, optax.tree.zeros_like(params))
    return jax.lax.scan(add_example, zeros, batch)[0]


class FusedTrainStep:
    """`make_train_step`, compiled to take several steps in a call and to use every local device.

    On a CPU, XLA maps its working memory afresh for each call, which costs up to a quarter of a
    step. On a GPU, each call is a round trip to the host.
    """

    def __init__(
        self,
        loss_fn: LossFunction,
        optimizer: optax.GradientTransformation,
        params: PyTree,
        *,
        batch_size: int,
        max_steps: int,
    ) -> None:
        """`params` are the initial parameters, and `max_steps` bounds the steps in a call."""
        param_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
        mesh = runtime.make_batch_mesh(batch_size, param_bytes)
        self.max_steps = max_steps
        self._optimizer = optimizer
        self._params = params
        self._sharding = NamedSharding(mesh, PartitionSpec())
        self._run_steps = _jit_steps(loss_fn, optimizer.update, mesh)
        self._compilation: Future | None = None

    def init_state(self) -> TrainState:
        """Create a state at step 0, replicated on the devices."""
        return jax.device_put(init_train_state(self._params, self._optimizer), self._sharding)

    def run_steps(
        self, state: TrainState, batches: Sequence[PyTree]
    ) -> tuple[TrainState, list[float]]:
        """Take a step for each batch. `state` is donated. Return the loss before each step."""
        if self._compilation:
            # After this, the call finds its executable in JAX's cache.
            self._compilation.result()
        state, losses = self._run_steps(state, self._stack_batches(batches), np.int32(len(batches)))
        return state, np.asarray(losses)[: len(batches)].tolist()

    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        """Trace the call for batches shaped like `batch`, to inspect or precompile it."""
        return self._run_steps.lower(state, self._stack_batches([batch]), np.int32(1))

    def compile_in_background(self, batch: PyTree) -> None:
        """Start to compile for batches shaped like `batch`. `run_steps` waits for the result."""

        # JAX's context managers do not reach other threads.
        @jax.enable_x64(jax.enable_x64.value)
        def compile_steps() -> None:
            state = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding),
                jax.eval_shape(self.init_state),
            )
            self.lower(state, batch).compile()

        pool = ThreadPoolExecutor(1)
        self._compilation = pool.submit(compile_steps)
        pool.shutdown(wait=False)

    def _stack_batches(self, batches: Sequence[PyTree]) -> PyTree:
        # Padded to `max_steps`, so that every call has one shape and compiles once.
        padding = [batches[0]] * (self.max_steps - len(batches))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *batches, *padding)


@cache
def _jit_steps(
    loss_fn: LossFunction, update: optax.TransformUpdateFn, mesh: Mesh
) -> jax.stages.Wrapped:
    [axis_name] = mesh.axis_names
    # The step never calls `init`, so optimizers that differ only there share it.
    optimizer = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    train_step = make_train_step(loss_fn, optimizer, axis_name=axis_name)

    def run_steps(
        state: TrainState, batches: PyTree, step_count: Int[Array, ""]
    ) -> tuple[TrainState, Losses]:
        def run_step(index: Array, carry: tuple[TrainState, Losses]) -> tuple[TrainState, Losses]:
            state, losses = carry
            state, metrics = train_step(state, jax.tree.map(lambda array: array[index], batches))
            return state, losses.at[index].set(metrics["loss"])

        losses = jnp.zeros(len(jax.tree.leaves(batches)[0]), jnp.float32)
        return jax.lax.fori_loop(0, step_count, run_step, (state, losses))

    replicated = PartitionSpec()
    in_specs = replicated, PartitionSpec(None, axis_name), replicated
    # With check_vma, gradients would be summed over the devices after every example.
    sharded = jax.shard_map(
        run_steps, mesh=mesh, in_specs=in_specs, out_specs=replicated, check_vma=False
    )
    options = runtime.get_device_profile().compiler_options
    return jax.jit(sharded, donate_argnums=0, compiler_options=options)
