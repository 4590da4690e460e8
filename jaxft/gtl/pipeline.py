"""Fitting a language model to one table. The estimator and the commands call this."""

from dataclasses import replace

import numpy as np

from jaxft.data.frames import has_names
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.rows import RowStructure, detect_row_structure
from jaxft.data.parsing import ParseOptions
from jaxft.data.splits import VALIDATION_FRACTION, Split, make_holdout_split, make_kfold_splits
from jaxft.errors import InputError, format_option
from jaxft.gtl.answer_head import AnswerHead
from jaxft.gtl.inputs import GTLInputs, load_base_model
from jaxft.gtl.labeled_rows import LabeledRows
from jaxft.gtl.language_model import LanguageModel
from jaxft.gtl.metadata import MetadataSource, TableMetadata
from jaxft.gtl.saved_run import GTLRun
from jaxft.gtl.serialization import resolve_metadata
from jaxft.gtl.task import PredictionTask
from jaxft.gtl.training import (
    TuningResult,
    load_finished_run,
    plan_head_training,
    plan_weight_training,
)
from jaxft.gtl.validation import OWN_TABLES, ValidationSet
from jaxft.gtl.verdict import (
    Reference,
    compute_estimate,
    encode_held_out_rows,
    make_unvalidated_verdict,
    score_held_out_rows,
)
from jaxft.training.loop import StopReason

# Appendix B.2 of the paper.
MAX_TRAINING_ROWS = 2048
MAX_VALIDATION_ROWS = 128
HEAD_FOLD_COUNT = 4


def fit_zero_shot(inputs: GTLInputs) -> GTLRun:
    """Return a run that predicts from the table metadata alone."""
    config = inputs.config
    if config.meta is None or config.steps or config.demonstrations:
        raise InputError(
            f"Without labeled rows, pass {format_option('meta')}, and neither "
            f"{format_option('steps')} nor {format_option('demonstrations')}."
        )
    metadata = TableMetadata.read(config.meta)
    # Raises if the labels are missing, before the model is downloaded.
    metadata.get_classes()
    task = PredictionTask(
        metadata=metadata,
        demonstrations=[],
        parse_options=ParseOptions.from_config(config),
        column_names=[feature.name for feature in metadata.features],
        has_column_names=True,
        max_tokens=config.max_tokens,
    )
    return _make_untrained_run(Reference(load_base_model(inputs), task, None))


def detect_structure(
    inputs: GTLInputs, rows: LabeledFrame, message_prefix: str = ""
) -> tuple[LabeledFrame, RowStructure]:
    """Return `rows` with the groups and times that splits must respect, and log what was found."""
    rows, structure = detect_row_structure(rows, inputs.data_config, "classification")
    # The table metadata decides which columns a prompt has.
    for message in structure.format_messages(is_identifier_dropped=False):
        inputs.display.log(message_prefix + message)
    return rows, structure


def prepare_rows(
    inputs: GTLInputs, rows: LabeledFrame, source: MetadataSource | None
) -> tuple[LabeledRows, list[str]]:
    """Pair `rows` with the metadata in `source`, or a draft. Also returns messages on parsing."""
    metadata, messages = resolve_metadata(rows, inputs.data_config, source)
    task = PredictionTask(
        metadata=metadata,
        demonstrations=[],
        parse_options=rows.get_parse_options(inputs.data_config),
        column_names=list(map(str, rows.x.columns)),
        has_column_names=has_names(rows.x),
        max_tokens=inputs.config.max_tokens,
    )
    return LabeledRows.from_frame(task, rows), messages


def fit_table(
    inputs: GTLInputs,
    rows: LabeledFrame,
    shots: int | None = None,
    test: LabeledFrame | None = None,
    holdout: float | None = None,
) -> GTLRun:
    """Select demonstrations from `rows`, and train on `rows` unless `steps` is 0.

    Args:
        inputs: The result of `prepare_inputs`.
        rows: The labeled rows.
        shots: Use only this many rows, balanced by class. Drafted metadata still covers all rows.
        test: Held-out rows, which are scored after the selection.
        holdout: The fraction of `rows` to hold out, in place of `test`.
    """
    config = inputs.config
    rng = np.random.default_rng(inputs.seed)
    structure = RowStructure()
    # Detection parses every column, which a fit without splits has no need for.
    if config.steps or test is not None or holdout is not None:
        rows, structure = detect_structure(inputs, rows)
    if holdout is not None:
        split_config = inputs.data_config.with_options(random_state=config.random_state)
        rows, test = rows.split(holdout, split_config, "classification")
    detect_leakage = inputs.data_config.detect_leakage
    labeled_rows, messages = prepare_rows(inputs, rows, config.meta)
    if shots is not None:
        class_count = len(np.unique(labeled_rows.answers))
        if shots < class_count:
            raise InputError(
                f"--shots {shots} cannot cover {class_count} classes. To predict without any "
                "labeled rows, use predict with --meta."
            )
        labeled_rows = labeled_rows.sample(shots, rng)
    if test is not None:
        encode_held_out_rows(test, labeled_rows, structure, detect_leakage=detect_leakage)
    model = load_base_model(inputs)
    for message in messages:
        inputs.display.log(message)
    if not config.steps:
        task = labeled_rows.sample(config.demonstration_count, rng).make_task()
        run = _make_untrained_run(Reference(model, task, labeled_rows))
    elif inputs.is_unvalidated:
        run = _resume_unvalidated_run(inputs, model, labeled_rows, rng)
    else:
        is_head = config.objective == "head" or not (config.objective or config.learning_rate)
        tune = _tune_head if is_head else _tune_weights
        run = tune(inputs, model, _shuffle_rows(labeled_rows, rng), rng)
    if run.reference is not None:
        reference = run.reference._replace(structure=structure, detect_leakage=detect_leakage)
        run = replace(run, reference=reference)
    if test is not None and run.stop_reason != StopReason.INTERRUPTED:
        with inputs.display.show_phase("Evaluating"):
            scores = score_held_out_rows(
                run.model, run.get_task(), run.verdict, run.reference, test
            )
        run.verdict["test"] = scores
    return run


def _make_untrained_run(reference: Reference) -> GTLRun:
    return GTLRun(reference.model, {}, make_unvalidated_verdict({}), reference.task, reference)


def _shuffle_rows(rows: LabeledRows, rng: np.random.Generator) -> LabeledRows:
    return rows.take(rng.permutation(len(rows))[:MAX_TRAINING_ROWS])


def _tune_head(
    inputs: GTLInputs, model: LanguageModel, rows: LabeledRows, rng: np.random.Generator
) -> GTLRun:
    """Train a head on all the rows, and validate it by cross-validation."""
    demonstration_indices, other_indices = rows.choose_demonstrations(
        inputs.config.untuned_demonstration_count, rng
    )
    reference = Reference(model, rows.take(demonstration_indices).make_task(), rows)
    # A prompt gives away the answers of its demonstrations, so their groups validate nothing.
    is_eligible = ~rows.find_related_rows(demonstration_indices)
    if inputs.config.demonstration_count:
        rows = rows.take(other_indices).with_task(reference.task)
        is_eligible = is_eligible[other_indices]
    max_count = MAX_VALIDATION_ROWS // HEAD_FOLD_COUNT
    folds = make_kfold_splits(rows.label_table, HEAD_FOLD_COUNT, rng)
    splits = [
        Split(train_indices, test_indices[is_eligible[test_indices]][:max_count])
        for train_indices, test_indices in folds
        if is_eligible[test_indices].any()
    ]
    sets = _make_validation_sets(rows, splits, reference)
    training = plan_head_training(inputs, model, rows, splits, sets)
    if run := load_finished_run(inputs, training.fingerprint):
        return replace(run, reference=reference)
    result = training.run()
    task = replace(rows.task, head=AnswerHead(**result.params)) if result.params else reference.task
    return GTLRun(model, result.metrics, _add_estimate(result, rows, splits), task, reference)


def _tune_weights(
    inputs: GTLInputs, model: LanguageModel, rows: LabeledRows, rng: np.random.Generator
) -> GTLRun:
    """Train all the weights on most of the rows, and validate them on the rest."""
    config = inputs.config
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_ROWS / len(rows))
    split = make_holdout_split(rows.label_table, fraction, rng)
    splits = [split] if len(split.test_indices) else []
    training_rows = rows.take(split.train_indices)
    untuned_task = training_rows.sample(config.untuned_demonstration_count, rng).make_task()
    reference = Reference(model, untuned_task, rows)
    if config.demonstration_count:
        rows = rows.with_task(untuned_task)
    tables = [training_rows.tokenize(model.tokenizer)]
    sets = _make_validation_sets(rows, splits, reference)
    training = plan_weight_training(inputs, model, tables, [config.demonstration_count], sets)
    if run := load_finished_run(inputs, training.fingerprint):
        return replace(run, reference=reference)
    result = training.run()
    task = rows.task if result.params else untuned_task
    verdict = _add_estimate(result, rows, splits)
    return GTLRun(result.apply_to(model), result.metrics, verdict, task, reference)


def _resume_unvalidated_run(
    inputs: GTLInputs, model: LanguageModel, rows: LabeledRows, rng: np.random.Generator
) -> GTLRun:
    """Train on every row, with the random draws of release 0.1.0."""
    count = inputs.config.demonstration_count
    task = rows.sample(count, rng).make_task()
    reference = Reference(model, task, rows)
    tables = [_shuffle_rows(rows, rng).tokenize(model.tokenizer)]
    training = plan_weight_training(inputs, model, tables, [count], {})
    if run := load_finished_run(inputs, training.fingerprint):
        return replace(run, reference=reference)
    result = training.run()
    return GTLRun(result.apply_to(model), result.metrics, result.verdict, task, reference)


def _make_validation_sets(
    rows: LabeledRows, splits: list[Split], reference: Reference
) -> dict[str, ValidationSet]:
    if not splits:
        return {}
    indices = np.concatenate([split.test_indices for split in splits])
    return {OWN_TABLES: ValidationSet([rows.take(indices)], [reference.task])}


def _add_estimate(result: TuningResult, rows: LabeledRows, splits: list[Split]) -> dict:
    if result.predictions is None:
        return result.verdict
    estimate = compute_estimate(rows, splits, result.predictions, is_tuned=bool(result.params))
    return result.verdict | {"estimate": estimate}
