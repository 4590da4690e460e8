"""jaxft's train step in PyTorch: the baseline in benchmarks, and the reference in tests."""

from pathlib import Path

import numpy as np
import torch
from schedulefree import AdamWScheduleFree

from convert.reference import Network, load_network


def compute_batch_loss(
    network: Network,
    x_context: np.ndarray,
    y_context: np.ndarray,
    x_query: np.ndarray,
    y_query: np.ndarray,
) -> torch.Tensor:
    """Compute the mean cross-entropy of episodes that have no padding and the same classes.

    The arrays are those of an `Episode`, with a leading batch axis.
    """
    device = next(network.module.parameters()).device
    class_count = len(np.unique(y_context))
    x = torch.tensor(np.concatenate([x_context, x_query], axis=1), device=device)
    y = torch.tensor(y_context, dtype=torch.float32, device=device)
    logits = network.forward(x, y)[..., :class_count].float() / network.temperature
    targets = torch.tensor(y_query[..., :class_count], device=device)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))


class TorchTrainer:
    """Schedule-free AdamW with gradient clipping on a reference implementation."""

    def __init__(
        self,
        checkpoint: Path,
        hyperparameters: tuple[float, float, float],
        *,
        backbone: str = "tabpfn_v2",
        device: str = "cpu",
        precision: str = "float32",
        batched: bool = False,
        compiled: bool = False,
    ) -> None:
        """Load the network and create its optimizer.

        Args:
            checkpoint: A classifier's checkpoint.
            hyperparameters: The learning rate, the weight decay and the maximum gradient norm.
            backbone: The `name` of the checkpoint's backbone.
            device: A PyTorch device.
            precision: "bfloat16" enables autocast.
            batched: Whether a batch is one forward pass, or one for each episode.
            compiled: Whether to apply `torch.compile` to each block.
        """
        self.network = load_network(checkpoint, backbone=backbone)
        module = self.network.module.to(device)
        self.params = [param for param in module.parameters() if param.requires_grad]
        self.device = device
        self.batched = batched
        self.autocast = precision == "bfloat16"
        if compiled:
            for block in self.network.blocks:
                block.compile()
        learning_rate, weight_decay, self.max_gradient_norm = hyperparameters
        self.optimizer = AdamWScheduleFree(self.params, lr=learning_rate, weight_decay=weight_decay)
        self.optimizer.train()

    def step(self, *batch: np.ndarray) -> float:
        """Take one step on the arrays of `compute_batch_loss`, and return the loss before it."""
        self.optimizer.zero_grad()
        chunk_count = 1 if self.batched else len(batch[0])
        total_loss = torch.zeros((), device=self.device)
        for chunk in zip(*(np.split(array, chunk_count) for array in batch), strict=True):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
                loss = compute_batch_loss(self.network, *chunk) / chunk_count
            loss.backward()
            total_loss += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.params, self.max_gradient_norm)
        self.optimizer.step()
        return total_loss.item()
