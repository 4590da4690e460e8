"""TabPFN v2 against the `tabpfn` package, on random parameters in the official format."""

import numpy as np
import pytest
import torch

from convert.check_parity import generate_edge_cases
from convert.random_checkpoint import write_random_checkpoint
from convert.to_torch import write_checkpoint
from jaxft import load_model
from jaxft.models.tabpfn_v2 import torch_randn
from tests.models.references import (
    FEATURE_COUNT,
    assert_parity,
    compute_reference_logits,
    make_inputs,
)

SIZES = {
    "official": {},
    "ungrouped": {"embed_dim": 128, "num_heads": 4, "num_layers": 3, "group_size": 1},
    "unaligned": {"embed_dim": 24, "num_heads": 3, "num_layers": 1, "seed": 7},
}


def test_logits_match_reference_on_edge_cases(tiny_checkpoint):
    assert_parity(tiny_checkpoint)


@pytest.mark.parametrize("name", ["ungrouped", "unaligned"])
def test_logits_match_reference_at_other_sizes(name, tmp_path):
    checkpoint = write_random_checkpoint(tmp_path / "random.ckpt", **SIZES[name])
    cases = [case for case in generate_edge_cases(10) if case.x.shape[1] == FEATURE_COUNT]
    assert_parity(checkpoint, cases)
    # Parity is vacuous unless the logits depend on the query.
    assert load_model(checkpoint).logits(*make_inputs()).std(axis=0).min() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_logits_match_reference_at_every_size_and_feature_count(name, tmp_path):
    checkpoint = write_random_checkpoint(tmp_path / "random.ckpt", **SIZES[name])
    assert_parity(checkpoint)
    assert load_model(checkpoint).logits(*make_inputs()).std(axis=0).min() > 1e-2


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_embedded_small_matches_reference(task, tmp_path):
    write_checkpoint(load_model("small", task), tmp_path / "small.ckpt")
    cases = generate_edge_cases(10 if task == "classification" else 0)
    cases = [case for case in cases if case.x.shape[1] == FEATURE_COUNT]
    assert_parity(tmp_path / "small.ckpt", cases)


def test_logits_match_reference_for_nonconsecutive_labels(tiny_checkpoint):
    x_context, y_context, x_query = make_inputs(class_count=4)
    inputs = x_context, np.array([0, 1, 2, 9])[y_context], x_query
    expected = compute_reference_logits(tiny_checkpoint, *inputs)
    np.testing.assert_allclose(load_model(tiny_checkpoint).logits(*inputs), expected, atol=1e-5)


@pytest.mark.parametrize("size", [1, 6, 15, 16, 21, 96, 4800])
def test_torch_randn_matches_pytorch(size):
    expected = torch.randn(size, generator=torch.Generator().manual_seed(3))
    np.testing.assert_allclose(torch_randn(3, size), expected, atol=5e-6)


@pytest.mark.parametrize("has_nans", [False, True])
def test_queries_are_independent_for_constant_context_column(has_nans, tiny_checkpoint):
    model = load_model(tiny_checkpoint)
    x_context, y_context, x_query = make_inputs()
    x_context[:, 2] = 0.1
    if has_nans:
        x_context[::4, 2] = np.nan
    x_query[0, 2] = 0.1
    x_query[-1] = 1e20

    batched = model.logits(x_context, y_context, x_query)
    unbatched = np.vstack([model.logits(x_context, y_context, row[None]) for row in x_query])

    assert np.isfinite(batched).all()
    np.testing.assert_allclose(batched, unbatched, atol=1e-5)
