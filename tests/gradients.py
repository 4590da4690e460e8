import jax

from jaxft.models.base import ComputeConfig, jit_highest_precision
from jaxft.training.losses import make_episode_loss

FLOAT32_CONFIG = ComputeConfig()


def compute_loss_and_gradients(model, episode, compute_config=FLOAT32_CONFIG, **options):
    """Trace again on each call, so that the result reflects a patched device profile."""

    def differentiate(compute_config, params, episode):
        loss_fn = make_episode_loss(model.backbone, compute_config, **options)
        return jax.value_and_grad(loss_fn)(params, episode)

    return jit_highest_precision(differentiate)(compute_config, model.params, episode)
