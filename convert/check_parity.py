"""Check that the Flax port gives the logits of the backbone's PyTorch package."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import tyro
from jaxtyping import Float, Real

from jaxft import InputError, configure_runtime, load_model
from jaxft.checkpoints import hub
from jaxft.cli import run_command
from jaxft.config import Task
from jaxft.data.scalers import fit_min_max_scaler
from jaxft.models.model import Model

CONTEXT_ROW_COUNT = 70
QUERY_ROW_COUNT = 25


@dataclass(frozen=True)
class Options:
    """Compare jaxft's logits with PyTorch's on edge cases. Exits with 1 if they differ."""

    model: tyro.conf.Positional[str]
    """A hub name or a checkpoint file; a converted directory or mini is exported first."""
    task: Task | None = None
    """Which model of a name or file that has two; the default is the classifier."""
    tolerance: float = 1e-4
    """The maximum absolute error of the logits that passes."""


class EdgeCase(NamedTuple):
    name: str
    # The context rows, then the queries.
    x: Float[np.ndarray, "rows features"]
    # Class indices, or z-scores.
    y_context: Real[np.ndarray, " context"]


def generate_edge_cases(max_classes: int) -> Iterator[EdgeCase]:
    """Yield tables for a backbone with `max_classes`, which is 0 for a regressor."""
    rng = np.random.default_rng(0)

    def make_table(feature_count: int, class_count: int = 3) -> tuple[np.ndarray, np.ndarray]:
        shape = CONTEXT_ROW_COUNT + QUERY_ROW_COUNT, feature_count
        x = rng.normal(size=shape) * rng.lognormal(size=feature_count)
        ranks = x[:CONTEXT_ROW_COUNT, 0].argsort().argsort()
        if max_classes:
            y = ranks * min(class_count, max_classes) // CONTEXT_ROW_COUNT
        else:
            y = rng.normal(ranks / 20 - 1.5, 0.3)
        return x.astype(np.float32), y

    for class_count in range(2, max_classes + 1):
        yield EdgeCase(f"{class_count} classes", *make_table(7, class_count))
    yield EdgeCase("1 feature", *make_table(1))
    yield EdgeCase("20 features", *make_table(20))
    for name, values in (("NaNs", [np.nan]), ("infinities", [np.inf, -np.inf, np.nan])):
        x, y = make_table(7)
        is_replaced = rng.random(x.shape) < 0.15
        yield EdgeCase(name, np.where(is_replaced, rng.choice(values, x.shape), x), y)
    x, y = make_table(7)
    x[:, [2, 4, 5]] = 0.3, 0, -7
    yield EdgeCase("constant columns", x, y)
    x, y = make_table(7)
    x[:, 2] = np.nan
    x[-1, 1] = 1e6
    yield EdgeCase("an empty column and an outlier", x, y)


def compute_logit_errors(
    model: Model, checkpoint: Path, cases: Iterable[EdgeCase] | None = None
) -> dict[str, float]:
    """Compare `model` with the reference implementation.

    Args:
        model: The port.
        checkpoint: The file that the backbone's PyTorch package loads.
        cases: By default, all of `generate_edge_cases`.

    Returns:
        The maximum absolute error of the logits, by the name of each case.
    """
    from convert import reference

    backbone = model.backbone
    network = reference.load_network(checkpoint, model.task, backbone.name)
    errors = {}
    for name, x, y_context in cases or generate_edge_cases(backbone.max_classes):
        # Only TabPFN v2 handles missing values and constant columns without its scaler.
        if backbone.scaling is not fit_min_max_scaler:
            x = backbone.scaling(x[:CONTEXT_ROW_COUNT], np.zeros(x.shape[1], bool))(x)
        inputs = x[:CONTEXT_ROW_COUNT], y_context, x[CONTEXT_ROW_COUNT:]
        expected = reference.compute_logits(network, *inputs).detach().numpy()
        errors[name] = float(np.abs(model.logits(*inputs) - expected).max())
    return errors


def _load_and_compare(options: Options) -> dict[str, float]:
    from convert.reference import SUFFIXES
    from convert.to_torch import write_checkpoint

    model = load_model(options.model, options.task)
    if options.model in hub.HUB_MODELS:
        checkpoint = hub.fetch_checkpoint(options.model, model.task)
    else:
        checkpoint = Path(options.model)
    suffix = SUFFIXES.get(model.backbone.name, checkpoint.suffix)
    with TemporaryDirectory() as temporary_directory:
        if not checkpoint.is_file() or checkpoint.suffix != suffix:
            checkpoint = Path(temporary_directory, f"exported{suffix or '.ckpt'}")
            write_checkpoint(model, checkpoint)
        return compute_logit_errors(model, checkpoint)


def check_parity(options: Options) -> None:
    """Print the error on each edge case, and exit with 1 if any exceeds the tolerance."""
    configure_runtime()
    try:
        errors = _load_and_compare(options)
    except ImportError as error:
        raise InputError(
            f"The check needs the backbone's own package ({error}). For TabPFN: pip install "
            '".[torch]". For the others, use the environment that `make references` creates.'
        ) from None
    for name, max_abs_error in errors.items():
        print(f"{name:<32}{max_abs_error:.1e}")
    passed = all(max_abs_error <= options.tolerance for max_abs_error in errors.values())
    print(f"{'Passed' if passed else 'FAILED'} at a tolerance of {options.tolerance:g}.")
    if not passed:
        sys.exit(1)


if __name__ == "__main__":
    # When a script is run by its path, the parent of `convert` is not in sys.path.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    run_command(Options, check_parity)
