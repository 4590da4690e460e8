"""The estimators of other packages that the benchmarks compare with."""

from pathlib import Path
from typing import Any

from jaxft.config import Task
from jaxft.errors import InputError


def make_catboost(task: Task, seed: int) -> Any:
    """Create CatBoost's estimator for `task`, at its defaults."""
    try:
        import catboost  # pyright: ignore[reportMissingImports]
    except ImportError:
        raise InputError('This benchmark needs CatBoost: pip install ".[benchmark]".') from None
    estimator_type = (
        catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    )
    return estimator_type(random_seed=seed, verbose=False, allow_writing_files=False)


def make_tabpfn(
    checkpoint: Path, task: Task, seed: int, categorical: list[int], learning_rate: float | None
) -> Any:
    """Create `tabpfn`'s stock estimator or, given a `learning_rate`, its fine-tuner."""
    import tabpfn
    import tabpfn.finetuning
    from tabpfn.constants import ModelVersion

    kind = "Regressor" if task == "regression" else "Classifier"
    arguments = {"model_path": checkpoint, "categorical_features_indices": categorical}
    if learning_rate is None:
        return getattr(tabpfn, f"TabPFN{kind}")(device="cpu", random_state=seed, **arguments)
    return getattr(tabpfn.finetuning, f"FinetunedTabPFN{kind}")(
        device="cpu",
        learning_rate=learning_rate,
        random_state=seed,
        model_version=ModelVersion.V2,
        **{f"extra_{kind.lower()}_kwargs": arguments},
    )
