"""Schedule-free AdamW on a float32 delta to frozen base parameters.

Optax rebuilds the averaged parameters from two others at every step. On the parameters themselves,
that rounding is as large as the updates of a tiny learning rate; on a delta that starts at zero, it
is negligible.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from jaxft.training.step import TrainState


class DeltaState(NamedTuple):
    """The parameters are `base + delta`."""

    base: PyTree
    delta: PyTree
    inner: PyTree


class AdamWState(NamedTuple):
    """The hyperparameters of schedule-free AdamW, and Optax's state."""

    # Traced, so that runs that differ only in these values share one compiled step.
    learning_rate: Float[Array, ""]
    weight_decay: Float[Array, ""]
    max_gradient_norm: Float[Array, ""]
    schedule_free: PyTree


def make_schedule_free_adamw(
    learning_rate: float, *, weight_decay: float = 0.01, max_gradient_norm: float = 1.0
) -> optax.GradientTransformation:
    """Create jaxft's default optimizer. Predict with `get_eval_params`, not `state.params`.

    It equals `optax.contrib.schedule_free_adamw` after gradient clipping, but stays exact at rates
    as small as 1e-7. In an `optax.chain`, it must come last.

    Args:
        learning_rate: A constant; the method needs no schedule.
        weight_decay: Decoupled decay of the whole parameters, not of their change.
        max_gradient_norm: Gradients are clipped to this global norm.
    """

    def init_adamw(delta: PyTree) -> AdamWState:
        values = jnp.array([learning_rate, weight_decay, max_gradient_norm], jnp.float32)
        state = AdamWState(*values, schedule_free=None)
        return state._replace(schedule_free=_make_schedule_free(state, delta).init(delta))

    return optax.GradientTransformationExtraArgs(
        partial(_init_delta, init_adamw), _update_adamw_delta
    )


def optimize_delta(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Apply `inner` to the change from the initial parameters, which its weight decay shrinks."""
    inner = optax.with_extra_args_support(inner)
    return optax.GradientTransformationExtraArgs(
        partial(_init_delta, inner.init), partial(_update_delta, inner.update)
    )


def set_learning_rate(state: TrainState, learning_rate: float) -> TrainState:
    """Replace the rate in a state from `make_schedule_free_adamw`."""
    adamw = state.opt_state.inner
    rate = jax.device_put(np.float32(learning_rate), adamw.learning_rate.sharding)
    inner = adamw._replace(learning_rate=rate)
    return state._replace(opt_state=state.opt_state._replace(inner=inner))


def get_learning_rate(state: TrainState) -> float:
    """Return the rate in a state from `make_schedule_free_adamw`, to six significant digits."""
    return float(f"{state.opt_state.inner.learning_rate:.6g}")


def get_eval_params(state: TrainState) -> PyTree:
    """Return the parameters to validate, predict and save with.

    These are the averaged parameters of a schedule-free optimizer, and `state.params` otherwise.
    """
    if delta_state := _find_state(state.opt_state, DeltaState):
        return optax.tree.add(delta_state.base, get_eval_delta(state))
    return _average_if_schedule_free(state.opt_state, state.params)


@jax.jit
def get_eval_delta(state: TrainState) -> PyTree:
    """Return `get_eval_params(state)` minus the initial parameters, free of cancellation error."""
    delta_state = _find_state(state.opt_state, DeltaState)
    if delta_state is None:
        raise ValueError("state is not from make_schedule_free_adamw or optimize_delta.")
    return _average_if_schedule_free(delta_state.inner, delta_state.delta)


def _average_if_schedule_free(opt_state: PyTree, params: PyTree) -> PyTree:
    state = _find_state(opt_state, optax.contrib.ScheduleFreeState)
    return params if state is None else optax.contrib.schedule_free_eval_params(state, params)


def _find_state[State](opt_state: PyTree, state_type: type[State]) -> State | None:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, state_type))
    return next((node for node in nodes if isinstance(node, state_type)), None)


def _init_delta(init_inner: Callable[[PyTree], PyTree], params: PyTree) -> DeltaState:
    delta = optax.tree.zeros_like(params)
    return DeltaState(params, delta, init_inner(delta))


def _update_delta(
    update_inner: Callable[..., tuple[PyTree, PyTree]],
    updates: PyTree,
    state: PyTree,
    params: PyTree = None,
    **extra_args: PyTree,
) -> tuple[PyTree, DeltaState]:
    updates, inner = update_inner(updates, state.inner, state.delta, base=state.base, **extra_args)
    delta = optax.tree.add(state.delta, updates)
    new_params = optax.tree.add(state.base, delta)
    return optax.tree.sub(new_params, params), DeltaState(state.base, delta, inner)


def _update_adamw(
    updates: PyTree, state: AdamWState, params: PyTree = None, **extra_args: PyTree
) -> tuple[PyTree, AdamWState]:
    clipped, _ = optax.clip_by_global_norm(state.max_gradient_norm).update(
        updates, optax.EmptyState()
    )
    optimizer = _make_schedule_free(state, extra_args["base"])
    updates, schedule_free = optimizer.update(clipped, state.schedule_free, params)
    return updates, state._replace(schedule_free=schedule_free)


def _make_schedule_free(state: AdamWState, base: PyTree) -> optax.GradientTransformation:
    def add_weight_decay(updates: PyTree, delta: PyTree) -> PyTree:
        return optax.tree.add_scale(updates, state.weight_decay, optax.tree.add(base, delta))

    adamw_without_momentum = optax.chain(
        optax.scale_by_rms(decay=0.999, eps=1e-8, eps_in_sqrt=False, bias_correction=True),
        optax.stateless(add_weight_decay),
        optax.scale_by_learning_rate(state.learning_rate),
    )
    return optax.contrib.schedule_free(adamw_without_momentum, state.learning_rate)


# One function for every instance, as compiled steps are cached by it.
_update_adamw_delta = partial(_update_delta, _update_adamw)
