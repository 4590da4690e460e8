"""A backbone with its parameters: the forward pass of the functional API."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from jaxft.config import Task, TuningDefaults
from jaxft.errors import InputError
from jaxft.models.base import (
    Backbone,
    ComputeConfig,
    Context,
    Params,
    forward,
    use_highest_precision,
)
from jaxft.models.inference import PrefilledModel
from jaxft.storage import compute_hash


@dataclass(frozen=True, eq=False)
class Model:
    """A network and its parameters. `apply` and `prefill` are pure functions of their arguments."""

    backbone: Backbone
    # A flat dict of arrays, by names such as "blocks.0.up.kernel".
    params: Params = field(repr=False)
    defaults: TuningDefaults = field(default_factory=TuningDefaults)
    # The edges of a regressor's bins, as z-scores.
    borders: Float[np.ndarray, " bin_edges"] | None = field(default=None, repr=False)
    # How `apply` and `prefill` compute. It is not saved.
    compute_config: ComputeConfig = field(default_factory=ComputeConfig)

    def apply(
        self, params: Params, context: Context, x_query: ArrayLike, *, kv_cache: PyTree = None
    ) -> Float[Array, "queries outputs"]:
        """Compute the network's logits. This works under `jax.jit`, `grad` and `vmap`.

        Args:
            params: Parameters shaped like `self.params`.
            context: The labeled rows, from `make_context`.
            x_query: The rows to predict, of shape (queries, features).
            kv_cache: From `prefill` with the same `params` and `context`; skips the context's rows.

        Returns:
            Logits of shape (queries, outputs). A classifier's first columns are the context's
            distinct labels in ascending order, and the rest are undefined. A regressor has a column
            for each bin between its `borders`, or for each quantile if it predicts quantiles.
        """
        return self._forward(params, context, jnp.asarray(x_query, jnp.float32), kv_cache)[0]

    def prefill(self, params: Params, context: Context) -> PyTree:
        """Compute the keys and values of `context`, as a pytree for the `kv_cache` of `apply`."""
        return self._forward(params, context, context.x[:1], None)[1]

    # Quoted, as the tests' shape checks read annotations before the class exists.
    def replace(self, **changes: Any) -> "Model":  # noqa: UP037
        """Return a copy with other fields, as in `model.replace(params=params)`."""
        return replace(self, **changes)

    def _forward(
        self, params: Params, context: Context, x_query: Array, kv_cache: PyTree
    ) -> tuple[Float[Array, "queries outputs"], PyTree]:
        feature_count = context.x.shape[1]
        if x_query.shape[1:] != (feature_count,):
            raise InputError(
                f"x_query must have shape (queries, {feature_count}), not {x_query.shape}."
            )
        padding = (0, 0), (0, self._get_padded_feature_count(feature_count) - feature_count)
        y = context.y.astype(jnp.int32 if self.task == "classification" else jnp.float32)
        context = context._replace(x=jnp.pad(context.x, padding), y=y)
        params = jax.tree.map(jnp.asarray, params)
        with use_highest_precision():
            return forward(
                self.backbone,
                self.compute_config,
                params,
                context,
                jnp.pad(x_query, padding),
                kv_cache,
            )

    def _get_padded_feature_count(self, feature_count: int) -> int:
        padded_count = self.backbone.get_padded_feature_count(feature_count)
        if padded_count < feature_count:
            raise InputError(
                f"This network accepts up to {padded_count} features, not {feature_count}."
            )
        return padded_count

    @property
    def task(self) -> Task:
        return "classification" if self.backbone.max_classes else "regression"

    def compute_hash(self) -> str:
        """Hash the config, the defaults and the arrays, for the fingerprint of a run."""
        config = self.backbone.hash_format.format_map(vars(self.backbone))
        arrays = (np.asarray(self.params[name]) for name in sorted(self.params))
        return compute_hash(config.encode(), self.defaults, self.borders, *arrays)

    def add_delta(self, delta: Params | None) -> "Model":  # noqa: UP037
        """Return a copy with `delta` added to its parameters, or this model if it is None."""
        if delta is None:
            return self
        params = {name: array + delta[name] for name, array in self.params.items()}
        return replace(self, params=params)

    def logits(
        self, x_context: ArrayLike, y_context: ArrayLike, x_query: ArrayLike
    ) -> Float[np.ndarray, "queries outputs"]:
        """Validate the inputs and compute the network's logits, compiled and in batches.

        Args:
            x_context: Shape (rows, features). Numbers, with NaN for missing values.
            y_context: Shape (rows,). Class indices from 0 or, for a regressor, z-scores.
            x_query: Shape (queries, features).

        Returns:
            A NumPy array with a column for each distinct label in ascending order, or for each bin
            or quantile.
        """
        x_context = np.asarray(x_context, np.float32)
        y_context = np.asarray(y_context)
        x_query = np.asarray(x_query, np.float32)
        self._check_inputs(x_context, y_context, x_query)
        prefilled = PrefilledModel(self.backbone, self.params, x_context, y_context.astype(float))
        return prefilled.compute_logits(x_query)

    def _check_inputs(
        self, x_context: np.ndarray, y_context: np.ndarray, x_query: np.ndarray
    ) -> None:
        if (
            x_context.ndim != 2
            or x_context.size == 0
            or y_context.shape != x_context.shape[:1]
            or x_query.shape[1:] != x_context.shape[1:]
        ):
            raise InputError(
                "x_context, y_context and x_query must have shapes (rows, features), (rows,) and "
                f"(queries, features), not {x_context.shape}, {y_context.shape} and "
                f"{x_query.shape}."
            )
        self._get_padded_feature_count(x_context.shape[1])
        max_classes = self.backbone.max_classes
        if self.task == "regression":
            if y_context.dtype.kind not in "iuf" or not np.isfinite(y_context).all():
                raise InputError("y_context of a regressor must have finite numbers only.")
        # JAX raises nothing for an index out of range.
        elif not np.isin(y_context, np.arange(max_classes)).all():
            raise InputError(f"y_context must have integers from 0 to {max_classes - 1} only.")
