import jax
import numpy as np
import pytest
from scipy.special import softmax

from jaxft.models.attention import attend, attend_packed, attend_to_prefix
from jaxft.models.base import ComputeConfig


def test_fused_kernel_gets_even_lengths_and_result_is_unchanged(monkeypatch):
    """JAX differentiates cuDNN's attention only over an even number of tokens."""
    lengths = []
    kernel = jax.nn.dot_product_attention

    def record_lengths(query, key, value, **options):
        lengths.extend((query.shape[1], key.shape[1]))
        return kernel(query, key, value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_lengths)
    config = ComputeConfig(attention_implementation="xla")
    arrays = jax.random.normal(jax.random.key(0), (3, 3, 5, 8))
    key_mask = jax.numpy.arange(5) < 4
    actual = attend_to_prefix(*arrays, key_mask, config)
    attend_packed(*arrays.swapaxes(1, 2)[:, :, :, None], key_mask, config)

    np.testing.assert_allclose(actual, attend(*arrays, key_mask, ComputeConfig()), atol=1e-5)
    assert lengths == [6, 6, 18, 18]


@pytest.mark.parametrize(
    ("query_count", "key_count", "sequence_count"),
    [
        pytest.param(8, 8, 32, id="two-full-tiles"),
        pytest.param(1, 11, 30, id="one-query"),
        pytest.param(5, 5, 17, id="prime-count"),
        pytest.param(130, 130, 2, id="longer-than-a-tile"),
    ],
)
def test_attend_packed_isolates_sequences_with_large_scores(query_count, key_count, sequence_count):
    rng = np.random.default_rng(0)
    query = 10 * rng.normal(size=(query_count, sequence_count, 2, 16)).astype("f4")
    key, value = 10 * rng.normal(size=(2, key_count, sequence_count, 2, 16)).astype("f4")
    key_mask = np.arange(key_count) != key_count - 2
    scores = np.einsum("qshc,kshc->qshk", query, key[key_mask], dtype=float) / 4
    expected = np.einsum("qshk,kshc->qshc", softmax(scores, axis=-1), value[key_mask])

    attend = jax.jit(attend_packed, static_argnums=4)
    actual = attend(query, key, value, key_mask, ComputeConfig(attention_implementation="xla"))

    np.testing.assert_allclose(actual, expected, atol=2e-3)
