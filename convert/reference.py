"""The backbones' PyTorch packages: the reference implementations for tests and benchmarks."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

# TabDPT's versions share an import name and conflict with jaxft's pins, so each is installed here.
TABDPT_DIRECTORY = Path(sys.prefix, "references")
# For the packages that read only one file format.
SUFFIXES = {
    "tabicl": ".ckpt",
    "tabicl_regressor": ".ckpt",
    "tabdpt_1_1": ".safetensors",
    "tabdpt_1_3": ".safetensors",
}


class Network(NamedTuple):
    module: torch.nn.Module
    # From (episodes, rows, features) and (episodes, context) to (episodes, queries, outputs).
    forward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    blocks: Iterable[torch.nn.Module]
    # The softmax temperature of the package's classifier.
    temperature: float


def load_network(
    checkpoint: Path, task: str = "classification", backbone: str = "tabpfn_v2"
) -> Network:
    """Load `checkpoint` with the package of the backbone named `backbone`."""
    if backbone == "tabpfn_v2":
        return _load_tabpfn(checkpoint, task)
    if backbone in ("tabicl", "tabicl_regressor"):
        return _load_tabicl(checkpoint)
    return _load_tabdpt(checkpoint, task, backbone)


def compute_logits(
    network: Network, x_context: np.ndarray, y_context: np.ndarray, x_query: np.ndarray
) -> torch.Tensor:
    """Compute the reference for `Model.logits`. A float `y_context` selects regression."""
    x = torch.tensor(np.vstack([x_context, x_query]), dtype=torch.float32)
    y = torch.tensor(y_context, dtype=torch.float32)
    output_count = None if y_context.dtype.kind == "f" else len(np.unique(y_context))
    return network.forward(x[None], y[None])[0, :, :output_count]


def import_tabdpt(backbone: str) -> ModuleType:
    """Import the version of `tabdpt` for `backbone`, as a module with that name."""
    if backbone not in sys.modules:
        file = TABDPT_DIRECTORY / backbone / "tabdpt" / "__init__.py"
        if not file.exists():
            raise ImportError(f"{file.parent} is missing")
        spec = importlib.util.spec_from_file_location(backbone, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[backbone] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[backbone])
    return sys.modules[backbone]


def _load_tabpfn(checkpoint: Path, task: str) -> Network:
    from tabpfn.model_loading import load_model

    estimator_type = "regressor" if task == "regression" else "classifier"
    module = load_model(path=checkpoint, estimator_type=estimator_type)[0]
    blocks = list(module.get_submodule("blocks").children())
    return Network(module, lambda x, y: module(x.transpose(0, 1), y.T).transpose(0, 1), blocks, 0.9)


def _load_tabicl(checkpoint: Path) -> Network:
    """Use training mode: evaluation mode rounds to bfloat16 on some CPUs, and has no gradients."""
    from tabicl._model.tabicl import TabICL

    content = torch.load(checkpoint, map_location="cpu", weights_only=True)
    module = TabICL(**content["config"] | {"dropout": 0.0})
    module.load_state_dict(content["state_dict"])
    stages = module.col_embedder.tf_col, module.row_interactor.tf_row, module.icl_predictor.tf_icl
    blocks = [block for stage in stages for block in stage.blocks]
    return Network(module, module.train(), blocks, 0.9)


def _load_tabdpt(checkpoint: Path, task: str, backbone: str) -> Network:
    """Use evaluation mode: training mode takes its statistics from the queries too."""
    estimator = import_tabdpt(backbone).TabDPTClassifier
    is_version_1_1 = backbone == "tabdpt_1_1"
    options = {"inf_batch_size": 512} if is_version_1_1 else {}
    module = estimator(model_weight_path=str(checkpoint), device="cpu", **options).model

    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.pad(x, (0, module.num_features - x.shape[-1]))
        if is_version_1_1:
            return module(x, y[..., None], "cls").transpose(0, 1)
        outputs = module(x, y, task == "classification").transpose(0, 1)
        return outputs[..., module.n_out :] if task == "regression" else outputs

    return Network(module, forward, module.transformer_encoder, 0.8 if is_version_1_1 else 1.0)
