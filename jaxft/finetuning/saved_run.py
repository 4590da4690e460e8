"""Saving and loading a run directory: `model/` (Orbax), `metrics.json` and `report.html`."""

import json
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.checkpoints.loading import MODEL_NAMES
from jaxft.checkpoints.mapping import check_tensors
from jaxft.checkpoints.orbax_io import read_orbax_metadata
from jaxft.checkpoints.run_layout import (
    CHECKPOINTS,
    METRICS,
    MODEL,
    REPORT,
    check_creatable,
    get_model_directory,
    make_run_exists_error,
    replace_model_directory,
)
from jaxft.checkpoints.saved_model import (
    get_delta_key,
    has_metadata_key,
    read_model,
    write_model,
)
from jaxft.config import VERSION_1_OPTIONS, FinetuneConfig
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.duplicates import count_leaked_rows
from jaxft.data.preprocessing import DEFAULT_OPTIONS, PredictionOptions, View
from jaxft.data.schema import Schema
from jaxft.data.table import Table
from jaxft.data.unusual import Ranges, find_usual_ranges
from jaxft.errors import InputError, format_items, format_option
from jaxft.finetuning.cross_validation import ScoredFold
from jaxft.finetuning.decision import Decision, find_positive_index
from jaxft.finetuning.ensemble import Member, Predictor
from jaxft.report.html import render_report
from jaxft.report.text import format_summary
from jaxft.storage import Fingerprint, check_keys, report_corruption, write_text_atomically
from jaxft.training.run_directory import RunFormat

REQUIRED_METRICS = ("verdict", "recipe", "rows", "task", "settings", "conditions")
FOLD_KEY = "fold_{}"


@dataclass(frozen=True, eq=False)
class Run:
    """A fitted predictor, the schema that encodes its inputs, and the JSON of `metrics.json`."""

    predictor: Predictor
    schema: Schema
    metrics: dict[str, Any]
    # The splits of `fitted_rows` that estimate its scores and choose its threshold.
    folds: tuple[ScoredFold, ...] = ()

    @property
    def verdict(self) -> dict[str, Any]:
        """The selected model and its scores, within `metrics`."""
        return self.metrics["verdict"]

    @cached_property
    def fitted_rows(self) -> Table:
        """The context without its last rows, if those were held out and added after scoring."""
        context = self.predictor.context
        held_out_count = len(self.metrics.get("held_out_lines", ()))
        return context.take(np.arange(len(context) - held_out_count)) if held_out_count else context

    def without_held_out_rows(self) -> Run:
        """Return the run as it was tested, with `fitted_rows` as its context."""
        if self.fitted_rows is self.predictor.context:
            return self
        metrics = self.metrics | {"held_out_lines": []}
        predictor = replace(self.predictor, context=self.fitted_rows)
        return replace(self, predictor=predictor, metrics=metrics)

    @cached_property
    def usual_ranges(self) -> Ranges:
        """The range of each feature beyond which a prediction is reported as unreliable."""
        return find_usual_ranges(self.predictor.context)

    @property
    def decision(self) -> Decision | None:
        """The rule that predicts a class from probabilities. None in a regression."""
        if self.schema.task == "regression":
            return None
        if stored := self.verdict.get("decision"):
            return Decision(stored["positive_index"], stored["threshold"])
        return Decision(find_positive_index(None, self.schema, self.fitted_rows.y))

    def __reduce__(self) -> tuple:
        """Exclude the cached properties from pickles and copies."""
        return type(self), (self.predictor, self.schema, self.metrics, self.folds)


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains a saved fine-tuning run."""
    return has_metadata_key(get_model_directory(directory), "schema")


def check_destination(directory: Path, *, overwrite: bool) -> None:
    """Raise `InputError` if saving to `directory` would fail, or replace files unasked."""
    check_creatable(directory)
    has_entries = any(
        path.exists()
        for path in (get_model_directory(directory), directory / METRICS, directory / REPORT)
    )
    if has_entries and not is_run_directory(directory):
        raise InputError(f"{directory} has a {MODEL}, {METRICS} or {REPORT} that is not a run's.")
    if has_entries and not overwrite:
        raise make_run_exists_error(directory)


def save_run(run: Run, directory: Path, *, overwrite: bool) -> None:
    """Save `run` in `directory`. An earlier run is replaced only after this one is read back."""
    check_destination(directory, overwrite=overwrite)
    predictor = run.predictor
    context = {name: array for name, array in vars(predictor.context).items() if array is not None}
    arrays = {"context": context}
    members = []
    for index, (view, weight, delta) in enumerate(predictor.members):
        members.append({"view": view.number, "weight": weight})
        if delta is not None:
            arrays[get_delta_key(index)] = delta
    metadata = {"schema": run.schema.to_json(), "members": members, "metrics": run.metrics}
    metadata["options"] = asdict(predictor.options)
    folds = [fold._asdict() for fold in run.folds if fold.predictions is not None]
    arrays |= {FOLD_KEY.format(index): fold for index, fold in enumerate(folds)}
    metadata["fold_count"] = len(folds)
    metrics = json.dumps(run.metrics, indent=2) + "\n"
    with replace_model_directory(directory) as model_directory:
        write_model(predictor.base, model_directory, run_arrays=arrays, run_metadata=metadata)
    # If a write below fails, no file of the earlier run may describe the new model.
    for name in (REPORT, METRICS):
        (directory / name).unlink(missing_ok=True)
    write_text_atomically(directory / METRICS, metrics)
    # Last, so that a rendering error can neither lose the model nor leave a stale report.
    write_text_atomically(directory / REPORT, render_report(run.metrics, run.schema))


def load_run(directory: Path) -> Run:
    """Load the run in `directory`, or raise `InputError` if it is absent or corrupt."""
    if not get_model_directory(directory).is_dir():
        hint = " Finish it with --resume." if (directory / CHECKPOINTS).is_dir() else ""
        raise InputError(
            f"{directory} is not a fine-tuning run: it has no {MODEL} directory.{hint}"
        )
    base, arrays, metadata = read_model(get_model_directory(directory))
    if "context" not in arrays and "schema" not in metadata:
        raise InputError(f"{directory / MODEL} is a converted checkpoint, not a fine-tuning run.")
    with report_corruption(get_model_directory(directory)):
        members = tuple(
            Member(View(member["view"]), member["weight"], arrays.pop(get_delta_key(index), None))
            for index, member in enumerate(metadata["members"])
        )
        stored = VERSION_1_OPTIONS if metadata["format_version"] == 1 else metadata["options"]
        options = PredictionOptions(**{name: stored[name] for name in vars(DEFAULT_OPTIONS)})
        predictor = Predictor(base, Table(**arrays.pop("context")), members, options)
        folds = tuple(
            ScoredFold(**arrays.pop(FOLD_KEY.format(index)))
            for index in range(metadata.get("fold_count", 0))
        )
        if arrays:
            raise ValueError(f"no member has the arrays {format_items(arrays)}")
        schema = Schema.from_json(metadata["schema"])
        run = Run(predictor, schema, metadata["metrics"], folds)
        _check_consistency(run)
    return run


def read_decision_options(directory: Path, fingerprint: Fingerprint) -> dict[str, Any]:
    """Return the decision options of any run in `directory` that has the data of `fingerprint`."""
    if not is_run_directory(directory):
        return {}
    model_directory = get_model_directory(directory)
    with report_corruption(model_directory):
        metrics = read_orbax_metadata(model_directory)["metrics"]
        is_same_data = metrics["conditions"].get("data") == fingerprint.get("data")
        return metrics["verdict"].get("decision", {}).get("options", {}) if is_same_data else {}


def check_unseen_by_base_run(model: str | Path, test_rows: LabeledFrame) -> None:
    """If `model` is a tuned run, reject `test_rows` that its parameters were fitted on."""
    path = Path(model)
    directory = path.parent if path.name == MODEL else path
    if model in MODEL_NAMES or not is_run_directory(directory):
        return
    run = load_run(directory)
    try:
        table = run.schema.encode(test_rows)
    except InputError:
        # The run was fitted on other columns or classes.
        return
    leaked_count = count_leaked_rows(table, run.fitted_rows)
    if leaked_count and run.predictor.tuned_members:
        raise InputError(
            f"{leaked_count} of the {len(table)} test rows are training rows of the run "
            f"{directory}, whose tuned weights this one starts from. Test on other rows or, if "
            f"the rows are independent, pass {format_option('detect_leakage', False)}."
        )


def _check_consistency(run: Run) -> None:
    """Raise the errors that later calls would, as version 1 has no checksum to detect them."""
    predictor = run.predictor
    if not math.isclose(sum(member.weight for member in predictor.members), 1):
        raise ValueError("the weights of its members do not sum to 1")
    shapes = {name: weight.shape for name, weight in predictor.base.params.items()}
    for member in predictor.members:
        if member.delta is not None:
            check_tensors(member.delta, shapes)
    if len(run.schema.features) != predictor.context.x.shape[1]:
        raise ValueError("its schema and its context differ in their number of features")
    if run.schema.task != predictor.base.task:
        raise ValueError("its schema and its model differ in their task")
    check_keys(run.metrics, REQUIRED_METRICS)
    check_keys(run.metrics["settings"], ["model"])
    FinetuneConfig(**run.metrics["settings"])
    format_summary(run.metrics)


def _read_metrics(directory: Path) -> dict[str, Any] | None:
    if not is_run_directory(directory):
        return None
    run = load_run(directory)
    with report_corruption(get_model_directory(directory)):
        # A resumed run is saved again, and the report reads more of its metrics than loading does.
        render_report(run.metrics, run.schema)
    return run.metrics


RUN_FORMAT = RunFormat(check_destination, _read_metrics, is_extensible=True)
