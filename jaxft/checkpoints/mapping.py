"""The mapping between a PyTorch state dict and the parameters of any network."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxft.errors import InputError, format_items
from jaxft.models.base import Architecture, Backbone, Params, get_param_shapes

StateDict = Mapping[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]

LEAF_RENAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}


class Source(NamedTuple):
    """The tensor of a state dict that holds a parameter, and the function that extracts it."""

    key: str
    shape: tuple[int, ...]
    extract: Callable[[np.ndarray], np.ndarray]


class FusedSlice(NamedTuple):
    """One of `slice_count` layers that PyTorch concatenates along their outputs."""

    name: str
    position: int
    slice_count: int


@dataclass(frozen=True)
class KeyMapping:
    """Maps a parameter's path to its key, component by component, and transposes kernels."""

    renames: Mapping[str, str | FusedSlice]
    # Applied to each key after `renames`.
    rewrite: Callable[[str], str] = str

    def get_sources(self, config: Architecture) -> dict[str, Source]:
        """Return the source of each parameter of the network that `config` builds."""
        sources = {}
        for name, shape in get_param_shapes(config).items():
            fused_slice = self._get_slice(name)
            output_count, *other_sizes = shape[::-1] if _is_kernel(name) else shape
            fused_shape = fused_slice.slice_count * output_count, *other_sizes
            extract = partial(_slice_fused_tensor, name, fused_slice)
            sources[name] = Source(fused_slice.name, fused_shape, extract)
        return sources

    def to_state_dict(self, params: Params) -> dict[str, np.ndarray]:
        """Return `params` with PyTorch's keys and layout."""
        slices = defaultdict(list)
        for fused_slice, name in sorted((self._get_slice(name), name) for name in params):
            slices[fused_slice.name].append(_transpose_kernel(name, np.asarray(params[name])))
        return {key: np.ascontiguousarray(np.concatenate(arrays)) for key, arrays in slices.items()}

    def _get_slice(self, name: str) -> FusedSlice:
        """Return the slice that holds the parameter `name`, named by its full key."""
        renames = LEAF_RENAMES | dict(self.renames)
        fused_slice = FusedSlice("", position=0, slice_count=1)
        components = []
        for component in name.split("."):
            renamed = renames.get(component, component)
            if isinstance(renamed, FusedSlice):
                fused_slice = renamed
                renamed = renamed.name
            components.append(renamed)
        return fused_slice._replace(name=self.rewrite(".".join(components)))


def read_params(
    state_dict: StateDict, sources: Mapping[str, Source], buffer_shapes: Shapes
) -> Params:
    """Validate `state_dict` and extract float32 parameters from it.

    Args:
        state_dict: The checkpoint's tensors.
        sources: From `KeyMapping.get_sources`.
        buffer_shapes: The shapes of the required tensors that are not parameters, by key.
    """
    shapes = {source.key: source.shape for source in sources.values()}
    check_tensors(state_dict, shapes | dict(buffer_shapes))
    return {
        name: np.ascontiguousarray(source.extract(state_dict[source.key]), np.float32)
        for name, source in sources.items()
    }


def check_tensors(tensors: StateDict, shapes: Shapes) -> None:
    """Raise `InputError` for the tensors that are missing, unexpected or of the wrong shape."""
    errors = []
    if missing := [key for key in shapes if key not in tensors]:
        errors.append(f"Missing tensors: {format_items(missing)}.")
    if unexpected := [key for key in tensors if key not in shapes]:
        errors.append(f"Unexpected tensors: {format_items(unexpected)}.")
    mismatches = [
        f"{key} is {np.shape(tensors[key])}, not {shape}"
        for key, shape in shapes.items()
        if key in tensors and np.shape(tensors[key]) != shape
    ]
    if mismatches:
        errors.append(f"Tensors of the wrong shape: {format_items(mismatches)}.")
    if errors:
        raise InputError(" ".join(errors))


def read_sizes(
    torch_config: Mapping[str, Any],
    keys: Mapping[str, str],
    minimums: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Return the integers that a checkpoint's config has, by jaxft's field names.

    Args:
        torch_config: The checkpoint's config.
        keys: The key in `torch_config` of each field.
        minimums: The smallest valid value of each field for which that is not 1.
    """
    sizes = {field: torch_config[key] for field, key in keys.items() if key in torch_config}
    for field, size in sizes.items():
        minimum = (minimums or {}).get(field, 1)
        if not isinstance(size, int) or size < minimum:
            raise InputError(
                f"Its config has {keys[field]}={size!r}; expected an integer of at least {minimum}."
            )
    return sizes


def to_torch_config(backbone: Backbone, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of `backbone` under their `keys`: the inverse of `read_sizes`."""
    return {key: getattr(backbone, field) for field, key in keys.items()}


def check_num_heads(embed_dim: int, num_heads: int) -> None:
    """Raise `InputError` unless `num_heads` divides `embed_dim`."""
    if embed_dim % num_heads:
        raise InputError(f"Its embed_dim={embed_dim} is not divisible by num_heads={num_heads}.")


def _slice_fused_tensor(name: str, fused_slice: FusedSlice, tensor: np.ndarray) -> np.ndarray:
    return _transpose_kernel(name, np.split(tensor, fused_slice.slice_count)[fused_slice.position])


def _transpose_kernel(name: str, array: np.ndarray) -> np.ndarray:
    return array.T if _is_kernel(name) else array


def _is_kernel(name: str) -> bool:
    return name.endswith(".kernel")
