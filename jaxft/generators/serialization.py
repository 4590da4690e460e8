"""Samplers as arrays and JSON, so that a checkpoint needs no pickle."""

import pkgutil
from dataclasses import fields
from typing import Any

import numpy as np

# The only classes that a checkpoint can instantiate. Import paths keep the imports lazy.
CLASS_PATHS = {
    "table": "jaxft.data.table.Table",
    "augment": "jaxft.generators.augment.Augment",
    "augment_sampler": "jaxft.generators.augment.AugmentSampler",
    "blend_sampler": "jaxft.generators.blend.BlendSampler",
    "table_sampler": "jaxft.generators.base.TableSampler",
    "scm_sampler": "jaxft.generators.scm.generator.SCMSampler",
}
TAGS = {path: tag for tag, path in CLASS_PATHS.items()}


class SerializationError(TypeError):
    """A value of an unknown class, such as the sampler of a user's own generator."""


def serialize_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return a JSON value that refers to the arrays that this function adds to `arrays`."""
    path = f"{type(value).__module__}.{type(value).__qualname__}"
    if path in TAGS:
        items = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"tag": TAGS[path]} | serialize_value(items, arrays)
    if isinstance(value, dict):
        return {"items": {str(key): serialize_value(item, arrays) for key, item in value.items()}}
    if type(value) in (tuple, list):
        return [serialize_value(item, arrays) for item in value]
    # Orbax rejects an empty array.
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biuf":
        name = str(len(arrays))
        arrays[name] = value
        return {"array": name}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    raise SerializationError(path)


def deserialize_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Invert `serialize_value`. Lists become tuples."""
    if isinstance(value, list):
        return tuple(deserialize_value(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.asarray(arrays[value["array"]])
    items = {key: deserialize_value(item, arrays) for key, item in value["items"].items()}
    return pkgutil.resolve_name(CLASS_PATHS[value["tag"]])(**items) if "tag" in value else items
