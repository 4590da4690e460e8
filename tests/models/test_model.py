import json
from dataclasses import fields
from functools import partial
from string import Formatter

import jax
import numpy as np
import pytest

from jaxft import InputError, load_model, make_context
from jaxft.checkpoints.converters import BACKBONES
from jaxft.models.llama import LlamaConfig
from jaxft.models.model import Model
from jaxft.storage import compute_hash
from tests.checkpoints.test_format_v1 import EXPECTED, FIXTURE_DIRECTORY
from tests.models.references import compute_reference_logits, make_inputs

MODEL_NAMES = [
    "tabpfn-v2",
    pytest.param("tabicl-v1", marks=pytest.mark.slow),
    "tabicl-v2",
    "tabdpt-1.1",
    "tabdpt-1.3",
]


@partial(jax.jit, static_argnums=0)
def apply_without_and_with_kv_cache(backbone, params, context, x_query):
    model = Model(backbone, {})
    kv_cache = model.prefill(params, context)
    return (
        model.apply(params, context, x_query),
        model.apply(params, context, x_query, kv_cache=kv_cache),
    )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_apply_matches_logits_without_and_with_kv_cache(name, checkpoints):
    model = load_model(checkpoints[name])
    x_context, y_context, x_query = make_inputs()
    context = make_context(x_context, y_context)

    outputs = apply_without_and_with_kv_cache(model.backbone, model.params, context, x_query)

    expected = model.logits(x_context, y_context, x_query)
    for logits in outputs:
        np.testing.assert_allclose(np.asarray(logits)[:, :3], expected, atol=1e-5)


@pytest.mark.parametrize("fill_value", [0.0, np.nan, 1e30])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_apply_ignores_padded_rows_and_features(name, fill_value, checkpoints):
    model = load_model(checkpoints[name])
    x_context, y_context, x_query = make_inputs()
    expected = compute_reference_logits(
        checkpoints[name], x_context[:45, :5], y_context[:45], x_query[:, :5]
    )
    x_context[45:] = fill_value
    x_context[:, 5:] = fill_value
    x_query[:, 5:] = fill_value
    y_context[45:] = 8
    context = make_context(x_context, y_context)._replace(
        row_count=np.int32(45), feature_count=np.int32(5)
    )

    outputs = apply_without_and_with_kv_cache(model.backbone, model.params, context, x_query)

    tolerance = 1e-5 if name == "tabpfn-v2" else 1e-4
    for logits in outputs:
        np.testing.assert_allclose(np.asarray(logits)[:, :3], expected, atol=tolerance, rtol=0)


def test_logits_keeps_query_order_across_batches(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("jaxft.models.inference.MAX_PENDING_BATCHES", 2)
    x_context, y_context, x_query = make_inputs()
    compute_logits = partial(load_model(tiny_checkpoint).logits, x_context, y_context)
    expected = np.tile(compute_logits(x_query), (150, 1))
    np.testing.assert_allclose(compute_logits(np.tile(x_query, (150, 1))), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("y_context", "query_feature_count", "message"),
    [([0, 10], 3, "from 0 to 9"), ([0, 0.5], 3, "integers"), ([0, 1], 2, "shapes")],
)
def test_logits_rejects_invalid_inputs(y_context, query_feature_count, message, tiny_checkpoint):
    x_query = np.ones((1, query_feature_count))
    with pytest.raises(InputError, match=message):
        load_model(tiny_checkpoint).logits(np.eye(2, 3), y_context, x_query)


def test_logits_rejects_too_many_features(checkpoints):
    x = np.eye(2, 40)
    with pytest.raises(InputError, match="up to 24 features, not 40"):
        load_model(checkpoints["tabdpt-1.1"]).logits(x, [0, 1], x)


@pytest.mark.parametrize("name", EXPECTED["models"]["logits"])
def test_compute_hash_matches_version_1(name):
    """Version 1 hashed the repr of a config with the fields that it stored."""
    directory = FIXTURE_DIRECTORY / "models" / name
    metadata = json.loads((directory / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    model = load_model(directory)
    arguments = ", ".join(f"{key}={value!r}" for key, value in metadata["config"].items())
    config = f"{type(model.backbone).__name__}({arguments})"
    arrays = [model.params[key] for key in sorted(model.params)]
    expected = compute_hash(config.encode(), model.defaults, model.borders, *arrays)
    assert model.compute_hash() == expected


@pytest.mark.parametrize("config_type", [*BACKBONES.values(), LlamaConfig])
def test_hash_format_has_every_field(config_type):
    names = {name for _, name, _, _ in Formatter().parse(config_type.hash_format) if name}
    assert names == {field.name for field in fields(config_type)}
