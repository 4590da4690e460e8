"""The interface of a network: a pure function of named parameters, and how it is computed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import Field, dataclass
from functools import cache, wraps
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree, Real
from numpy.typing import ArrayLike

from jaxft import runtime
from jaxft.data.scalers import ScalerFactory
from jaxft.errors import InputError

ComputeDtype = Literal["float32", "bfloat16"]
# NumPy or JAX arrays, by the path of each parameter in the network, as in "blocks.0.up.kernel".
Params = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    """How a network is computed. Every choice gives the same function, up to rounding."""

    # The dtype of the operands of the blocks' matrix products, which accumulate in float32.
    compute_dtype: ComputeDtype = "float32"
    # Scan over the blocks and rematerialize each. That takes far less memory and compiles faster,
    # but a gradient takes longer.
    scan_layers: bool = False
    # The kernel of `jax.nn.dot_product_attention`. None selects jaxft's chunked attention.
    attention_implementation: Literal["cudnn", "xla"] | None = None

    @property
    def activation_dtype(self) -> ComputeDtype:
        """The dtype of TabPFN v2's cells. A GPU is memory-bound; a CPU is faster in float32."""
        return self.compute_dtype if self.attention_implementation else "float32"


INFERENCE_CONFIG = ComputeConfig(scan_layers=True)


class Context(NamedTuple):
    """Labeled rows. Rows and features beyond the counts are padding, and change no output."""

    x: Float[Array, "context features"]
    # Class indices from 0, or z-scores for regression.
    y: Real[Array, " context"]
    row_count: Int[Array, ""]
    feature_count: Int[Array, ""]

    @property
    def row_mask(self) -> Bool[Array, " context"]:
        """True for each row that is not padding."""
        return jnp.arange(len(self.x)) < self.row_count

    def compute_class_ranks(self, max_classes: int) -> Int[Array, " context"]:
        """Return the rank of each row's class among the classes that occur in the context."""
        return self.count_present_classes(jnp.arange(max_classes) < self.y[:, None])

    def count_present_classes(
        self, class_mask: Bool[Array, "*rows classes"]
    ) -> Int[Array, " *rows"]:
        """Count the classes in `class_mask` that occur in the context."""
        one_hot = self.y[:, None] == jnp.arange(class_mask.shape[-1])
        return (class_mask & one_hot.any(axis=0, where=self.row_mask[:, None])).sum(axis=-1)


def make_context(x: ArrayLike, y: ArrayLike) -> Context:
    """Wrap labeled rows for `Model.apply`. This works under `jax.jit`, `grad` and `vmap`.

    Args:
        x: Shape (rows, features). Numbers, with NaN for missing values.
        y: Shape (rows,). Class indices from 0 or, for a regressor, z-scores.

    Returns:
        A context without padding.
    """
    x = jnp.asarray(x, jnp.float32)
    y = jnp.asarray(y)
    if x.ndim != 2 or x.size == 0 or y.shape != x.shape[:1]:
        raise InputError(
            f"x and y must have shapes (rows, features) and (rows,), not {x.shape} and {y.shape}."
        )
    return Context(x, y.astype(jnp.float32), *map(jnp.int32, x.shape))


class CostEstimate(NamedTuple):
    """The estimated cost of one row."""

    # Of a forward pass. A gradient takes three times as many.
    flops: int
    # The number of activations between two blocks, which limits the query batch size.
    activation_size: int
    # The memory for a gradient, without and with `ComputeConfig.scan_layers`.
    gradient_bytes: int
    remat_gradient_bytes: int
    # What a context row adds to the KV cache.
    kv_cache_bytes: int


@runtime_checkable
class Architecture(Protocol):
    """A frozen dataclass that configures a network."""

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        """Create the network with random parameters."""
        ...

    def __hash__(self) -> int: ...


@runtime_checkable
class Backbone(Architecture, Protocol):
    """The config and limits of a tabular network, which is called as in `forward`."""

    name: ClassVar[str]
    max_rows: ClassVar[int]
    # The softmax temperature, in prediction and in training.
    temperature: ClassVar[float]
    # Whether the outputs are evenly spaced quantiles of the target's z-score, instead of logits.
    predicts_quantiles: ClassVar[bool]
    # Formats every field for `Model.compute_hash`. Runs store that hash, so this never changes.
    hash_format: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Field]]

    @property
    def max_classes(self) -> int:
        """0 for a regressor, whose outputs are the bins of a histogram, or quantiles."""
        ...

    @property
    def num_outputs(self) -> int: ...

    @property
    def embed_dim(self) -> int: ...

    @property
    def num_heads(self) -> int: ...

    @property
    def scaling(self) -> ScalerFactory:
        """The preprocessing that the network requires."""
        ...

    def get_padded_feature_count(self, feature_count: int) -> int:
        """Return the network's input width for `feature_count`; smaller if that is too many."""
        ...

    def estimate_costs(self, context_row_count: int, feature_count: int) -> CostEstimate:
        """Estimate the cost of one row, given the size of the context."""
        ...


@dataclass(frozen=True)
class _AbstractModel:
    graph: nnx.GraphDef
    paths: dict[str, tuple]
    shapes: dict[str, tuple[int, ...]]


def get_named_leaves(state: nnx.State) -> dict[str, tuple[tuple, Any]]:
    """Return each parameter's path and variable, by its name in `Params`."""
    return {".".join(map(str, path)): (path, leaf) for path, leaf in nnx.to_flat_state(state)}


@cache
def _get_abstract_model(config: Architecture, compute_config: ComputeConfig) -> _AbstractModel:
    graph, state = nnx.split(nnx.eval_shape(lambda: config.build(compute_config, nnx.Rngs(0))))
    leaves = get_named_leaves(state)
    paths = {name: path for name, (path, _) in leaves.items()}
    shapes = {name: leaf.shape for name, (_, leaf) in leaves.items()}
    return _AbstractModel(graph, paths, shapes)


def get_param_shapes(config: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter by name, without allocating any."""
    return dict(_get_abstract_model(config, INFERENCE_CONFIG).shapes)


def merge_params(config: Architecture, compute_config: ComputeConfig, params: Params) -> Any:
    """Return the module of the type that `config.build` creates, holding `params`."""
    abstract_model = _get_abstract_model(config, compute_config)
    state = nnx.from_flat_state({path: params[name] for name, path in abstract_model.paths.items()})
    return nnx.merge(abstract_model.graph, state)


def forward(
    backbone: Backbone,
    compute_config: ComputeConfig,
    params: Params,
    context: Context,
    x_query: Float[Array, "queries features"],
    kv_cache: PyTree = None,
) -> tuple[Float[Array, "queries outputs"], PyTree]:
    """Apply the network to one table.

    Args:
        backbone: The network's config.
        compute_config: How to compute it.
        params: Its parameters.
        context: The labeled rows, padded to `backbone.get_padded_feature_count` features.
        x_query: The rows to predict, padded likewise.
        kv_cache: From an earlier call with the same context, whose rows are then skipped.

    Returns:
        The logits and the KV cache. A classifier's first logits are the context's classes.
    """
    return merge_params(backbone, compute_config, params)(context, x_query, kv_cache)


def use_highest_precision() -> AbstractContextManager:
    """Return a context manager in which a GPU does not round operands to TensorFloat-32."""
    return jax.default_matmul_precision("highest")


def jit_highest_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, whose first argument is static, with full float32 matrix products."""

    @wraps(function)
    def call_with_highest_precision(*arguments: PyTree) -> PyTree:
        with use_highest_precision():
            return function(*arguments)

    jitted = jax.jit(
        call_with_highest_precision, static_argnums=0, compiler_options=runtime.GPU_COMPILER_OPTIONS
    )
    # The host program may have enabled 64-bit types.
    return jax.enable_x64(False)(jitted)
