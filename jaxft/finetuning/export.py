"""Export of one network of a run as a `tabpfn` checkpoint, with its context and settings."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from jinja2 import Environment, PackageLoader, StrictUndefined

from jaxft.checkpoints.hub import HUB_MODELS, get_hub_file
from jaxft.checkpoints.loading import EMBEDDED
from jaxft.checkpoints.tabpfn import to_checkpoint
from jaxft.checkpoints.torch_io import write_safetensors
from jaxft.data.outliers import Bounds, clip_features, find_feature_bounds
from jaxft.errors import InputError
from jaxft.finetuning.ensemble import Member, Predictor
from jaxft.finetuning.saved_run import Run
from jaxft.models.tabpfn_v2 import TabPFNv2Config
from jaxft.report.tables import SCORE_NAMES
from jaxft.storage import write_atomically

# The member was tuned without tabpfn's preprocessing, so every optional step is disabled.
INFERENCE_CONFIG = {
    "PREPROCESS_TRANSFORMS": [{"name": "none", "categorical_name": "numeric"}],
    "FINGERPRINT_FEATURE": False,
    "FEATURE_SHIFT_METHOD": None,
    "CLASS_SHIFT_METHOD": None,
    "OUTLIER_REMOVAL_STD": None,
    "PASSTHROUGH_INF": True,
    "MIN_UNIQUE_FOR_NUMERICAL_FEATURES": 0,
    "REGRESSION_Y_PREPROCESS_TRANSFORMS": [None],
}


def export_run(run: Run, directory: Path) -> None:
    """Atomically create `directory` with the checkpoint, context rows, settings and a README.

    Raises:
        InputError: If `directory` exists, or if `tabpfn` cannot use the run.
    """
    _check_exportable(run, directory)
    run = replace(run, predictor=_select_member(run.predictor))
    predictor = run.predictor
    model_name = run.metrics["settings"]["model"]
    # Prior Labs' licence requires the name of a derived model to start with "TabPFN".
    prefix = "" if model_name in EMBEDDED else "TabPFN-"
    file_name = f"{prefix}{run.verdict['kept']}.safetensors"
    readme = _render_readme(run, model_name, file_name)
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        delta = predictor.members[0].delta
        model = predictor.base if delta is None else predictor.base.add_delta(delta)
        write_safetensors(to_checkpoint(model), temporary_directory / file_name)
        x = clip_features(predictor.context.x, _get_bounds(run)) - _compute_origins(run)
        np.savez(temporary_directory / "context.npz", x=x, y=predictor.context_targets)
        settings = json.dumps(_make_settings(run), indent=2) + "\n"
        (temporary_directory / "settings.json").write_text(settings)
        (temporary_directory / "README.md").write_text(readme, encoding="utf-8")


def _select_member(predictor: Predictor) -> Predictor:
    """Keep the first tuned member or else the base network, with the rows that it reads."""
    # tabpfn cannot add the derived columns of the untuned predictor's own views.
    base_member = Member(predictor.options.get_plain_view(0))
    member = (*predictor.tuned_members, base_member)[0]
    indices = member.view.sample_context(predictor.context, predictor.options.context_rows)
    return replace(predictor, context=predictor.context.take(indices), members=(member,))


def _check_exportable(run: Run, directory: Path) -> None:
    backbone = run.predictor.base.backbone
    classes = run.schema.target.classes
    if directory.exists():
        raise InputError(f"{directory} exists already.")
    if not isinstance(backbone, TabPFNv2Config):
        raise InputError(
            "Only TabPFN v2's architecture exports to tabpfn. For the weights in their own "
            "package's format, save the run and, in a checkout of jaxft, use: python "
            "convert/to_torch.py RUN/model FILE"
        )
    if classes is not None and len(classes) > backbone.max_classes:
        raise InputError(
            f"The run has {len(classes)} classes, and tabpfn takes up to {backbone.max_classes}."
        )


def _render_readme(run: Run, model_name: str, file_name: str) -> str:
    environment = Environment(loader=PackageLoader("jaxft", "assets"), undefined=StrictUndefined)
    return environment.get_template("export.md.jinja").render(
        file=file_name,
        task=run.schema.task,
        verdict=run.metrics["verdict"],
        score_names=SCORE_NAMES,
        embedded=model_name in EMBEDDED,
        official=model_name in HUB_MODELS,
        repository=get_hub_file("tabpfn-v2", run.schema.task).repository,
    )


def _make_settings(run: Run) -> dict[str, Any]:
    arguments = {
        "n_estimators": 1,
        "softmax_temperature": run.predictor.base.backbone.temperature,
        "device": "cpu",
        # On a CPU, tabpfn would reject more than 1,000 rows.
        "ignore_pretraining_limits": True,
        "inference_config": INFERENCE_CONFIG,
    }
    # JSON has no infinity.
    bounds = [
        [bound if math.isfinite(bound) else None for bound in pair]
        for pair in _get_bounds(run).tolist()
    ]
    return {
        "arguments": arguments,
        "features": [
            asdict(column) | {"origin": origin, "low": low, "high": high}
            for column, origin, (low, high) in zip(
                run.schema.features, _compute_origins(run).tolist(), bounds, strict=True
            )
        ],
        "classes": run.schema.target.to_json()["classes"],
        "validation": run.verdict.get("first_member"),
    }


def _get_bounds(run: Run) -> Float[np.ndarray, "features 2"]:
    """Return the bounds to which the exported member's view clips each feature."""
    bounds = find_feature_bounds(run.predictor.context)
    is_clipping = run.predictor.members[0].view.is_clipping
    return bounds if is_clipping else np.full_like(bounds, Bounds())


def _compute_origins(run: Run) -> Float[np.ndarray, " features"]:
    """Return each feature's minimum. Subtracting it preserves precision in tabpfn's float32."""
    x = clip_features(run.predictor.context.x, _get_bounds(run))
    return np.nan_to_num(x.min(axis=0, where=np.isfinite(x), initial=np.inf), posinf=0)
