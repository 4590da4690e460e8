import jax
import jax.numpy as jnp
import numpy as np

from jaxft.models.layers import gelu


def test_gelu_gradient_is_exact_at_and_far_from_zero():
    x = jnp.array([-50, -5, -1, -1e-30, 0, 1e-38, 1e-10, 0.5, 50])
    expected = jax.jit(jax.grad(lambda x: jax.nn.gelu(x, approximate=False).sum()))(x)
    actual = jax.jit(jax.grad(lambda x: gelu(x).sum()))(x)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
