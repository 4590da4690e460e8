"""Tiny backbones, and inputs of one shape, so that tests share their compiled functions."""

import numpy as np

from convert import reference
from convert.check_parity import CONTEXT_ROW_COUNT, QUERY_ROW_COUNT, compute_logit_errors
from jaxft import load_model
from jaxft.checkpoints.converters import to_checkpoint
from tests.tables import make_numeric_table

# That of most edge cases in `check_parity`.
FEATURE_COUNT = 7
TINY_TABICL = {
    "embed_dim": 16,
    "col_num_inds": 5,
    **{f"{stage}_{size}": 2 for stage in ("col", "row", "icl") for size in ("num_blocks", "nhead")},
}
TINY_TABDPT = {"emsize": 32, "nhead": 2, "nlayers": 3, "max_num_features": 24}
TINY_CONFIGS = {
    "tabicl-v1": TINY_TABICL,
    "tabicl-v2": TINY_TABICL,
    "tabdpt-1.1": TINY_TABDPT,
    "tabdpt-1.3": TINY_TABDPT | {"ff_dim": 24, "y_encoder_dim": 8, "n_thinking_rows": 30},
}


def make_inputs(class_count=3):
    """Return `x_context`, `y_context` and `x_query`."""
    table = make_numeric_table(CONTEXT_ROW_COUNT + QUERY_ROW_COUNT, FEATURE_COUNT, class_count)
    return table.x[:CONTEXT_ROW_COUNT], table.y[:CONTEXT_ROW_COUNT], table.x[CONTEXT_ROW_COUNT:]


def load_reference(checkpoint):
    return reference.load_network(checkpoint, backbone=load_model(checkpoint).backbone.name)


def compute_reference_logits(checkpoint, *inputs):
    return reference.compute_logits(load_reference(checkpoint), *inputs).detach().numpy()


def assert_parity(checkpoint, cases=None, task=None):
    errors = compute_logit_errors(load_model(checkpoint, task), checkpoint, cases)
    assert errors
    assert all(error < 1e-4 for error in errors.values()), errors


def assert_gradients_match(gradient_model, network):
    """Compare a model whose parameters are gradients with `network` after its backward pass."""
    actual = to_checkpoint(gradient_model)["state_dict"]
    expected = {
        key: param.grad.numpy()
        for key, param in network.module.named_parameters()
        if param.grad is not None
    }
    norms = {key: np.linalg.norm(gradient) for key, gradient in expected.items()}
    # Some gradients, such as that of a key's bias, are zero up to rounding.
    absolute_tolerance = 1e-6 * np.linalg.norm(list(norms.values()))
    assert absolute_tolerance > 0
    for key, norm in norms.items():
        assert np.linalg.norm(actual[key] - expected[key]) < 1e-3 * norm + absolute_tolerance, key
