"""Parameters as one vector. An elementwise optimizer then needs only a few kernels."""

import math
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxft.models.base import Params
from jaxft.training.step import LossFunction


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedParams:
    """A pytree whose one leaf is the concatenation of named arrays."""

    vector: PyTree
    # The name and shape of each array, in order.
    layout: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})

    @classmethod
    def pack(cls, params: Params) -> Self:
        """Concatenate `params` on the host."""
        names = sorted(params)
        vector = np.concatenate([np.ravel(params[name]) for name in names])
        return cls(vector, tuple((name, np.shape(params[name])) for name in names))

    def unpack(self) -> Params:
        """Invert `pack`. This works under `jax.jit` and `grad`, and on a NumPy vector."""
        offsets = list(accumulate(math.prod(shape) for _, shape in self.layout[:-1]))
        split = np.split if isinstance(self.vector, np.ndarray) else jnp.split
        pieces = zip(self.layout, split(self.vector, offsets), strict=True)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}


@cache
def accept_packed_params(loss_fn: LossFunction) -> LossFunction:
    """Return `loss_fn` as a function of `PackedParams`. Cached, so that its step compiles once."""
    return lambda packed, example: loss_fn(packed.unpack(), example)


def unpack_tree(tree: PyTree) -> PyTree:
    """Replace each `PackedParams` in `tree` by its named NumPy arrays."""
    return jax.tree.map(
        lambda node: jax.device_get(node).unpack() if _is_packed(node) else node,
        tree,
        is_leaf=_is_packed,
    )


def pack_tree_like(template: PyTree, tree: PyTree) -> PyTree:
    """Invert `unpack_tree`, for a `tree` with the structure of `unpack_tree(template)`."""
    return jax.tree.map(
        lambda node, arrays: PackedParams.pack(arrays) if _is_packed(node) else arrays,
        template,
        tree,
        is_leaf=_is_packed,
    )


def _is_packed(node: object) -> bool:
    return isinstance(node, PackedParams)
