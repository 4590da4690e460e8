import jax
import numpy as np

from jaxft import Checkpointer
from jaxft.training.checkpointing import Checkpoint, StepMetrics
from jaxft.training.packing import PackedParams, accept_packed_params

PARAMS = {"kernel": np.arange(6, dtype="f4").reshape(2, 3), "bias": np.float32([7, 8])}


def test_gradient_of_packed_params_equals_that_of_named_ones():
    def loss_fn(params, example):
        return (example @ params["kernel"]).sum() * params["bias"][1]

    example = np.float32([2, -1])
    actual = jax.grad(accept_packed_params(loss_fn))(PackedParams.pack(PARAMS), example).unpack()
    jax.tree.map(np.testing.assert_array_equal, actual, jax.grad(loss_fn)(PARAMS, example))


def test_checkpoint_stores_packed_params_by_name(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    packed = PackedParams.pack(PARAMS)
    checkpointer.save(Checkpoint({"params": packed}, [StepMetrics(1, 0.0, 0.0, None)], None))
    for params in (PARAMS, packed):
        template = {"params": jax.tree.map(np.zeros_like, params)}
        restored = checkpointer.restore_latest(template).state
        jax.tree.map(np.testing.assert_array_equal, restored, {"params": params})
