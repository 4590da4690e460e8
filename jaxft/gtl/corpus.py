"""Generative Tabular Learning on a corpus: a directory of tables."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.io import TABLE_SUFFIXES, read_table
from jaxft.data.labeled_frame import LabeledFrame, read_labeled_frame
from jaxft.data.splits import make_holdout_split
from jaxft.errors import InputError, format_items
from jaxft.gtl.config import UNTUNED_DEMONSTRATION_COUNT
from jaxft.gtl.inputs import GTLInputs, load_base_model
from jaxft.gtl.labeled_rows import LabeledRows
from jaxft.gtl.pipeline import (
    MAX_TRAINING_ROWS,
    MAX_VALIDATION_ROWS,
    detect_structure,
    prepare_rows,
)
from jaxft.gtl.saved_run import GTLRun
from jaxft.gtl.training import load_finished_run, plan_weight_training
from jaxft.gtl.validation import NEW_TABLES, OWN_TABLES, ValidationSet

# Section 4 of the paper.
DEMONSTRATION_COUNTS = (0, 2, 4)
# Each table gives this many validation rows, or its part of `MAX_VALIDATION_ROWS` if that is more.
MIN_TABLE_VALIDATION_ROWS = 16
MAX_VALIDATION_FRACTION = 0.1
TABLES_PER_VALIDATION_TABLE = 5


def read_corpus(
    directory: Path, target: str | None, data_config: FinetuneConfig, read_options: ReadOptions
) -> dict[str, LabeledFrame]:
    """Read the tables in `directory`, by file stem. The default `target` is the last column."""
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in TABLE_SUFFIXES)
    if not paths:
        raise InputError(f"{directory} contains no table.")
    tables = {}
    for path in paths:
        if path.stem in tables:
            raise InputError(f"{directory} contains two tables named {path.stem!r}.")
        column = target or read_table(path, read_options).columns[-1]
        tables[path.stem] = read_labeled_frame(path, column, data_config, read_options)
    return tables


def fit_corpus(
    inputs: GTLInputs,
    tables: Mapping[str, LabeledFrame],
    metadata_directory: Path,
    validation_names: Collection[str] | None = None,
) -> GTLRun:
    """Train one model on several tables, and validate it on them and on others.

    Args:
        inputs: The result of `prepare_inputs`.
        tables: The labeled rows, by name.
        metadata_directory: May contain NAME.json for each table. Other metadata is drafted.
        validation_names: The tables that are not trained on. Default: a random fifth.
    """
    # Check every table before the model is downloaded.
    corpus = {
        name: _prepare_table(inputs, name, rows, metadata_directory)
        for name, rows in tables.items()
    }
    new_names = _choose_validation_tables(inputs, list(corpus), validation_names)
    own_names = [name for name in corpus if name not in new_names]
    model = load_base_model(inputs)
    rng = np.random.default_rng(inputs.seed)
    tokenized_tables = []
    parts: dict[str, dict[str, LabeledRows]] = {OWN_TABLES: {}, NEW_TABLES: {}}
    for name in own_names:
        max_count = int(MAX_VALIDATION_FRACTION * len(corpus[name]))
        count = min(max_count, _count_validation_rows(inputs, len(own_names)))
        rows = corpus[name].sample(MAX_TRAINING_ROWS + count, rng)
        if count and not (rows.groups is None and rows.times is None):
            training, validation = make_holdout_split(rows.label_table, count / len(rows), rng)
            count = min(count, len(validation))
            rows = rows.take(np.concatenate([validation[:count], training]))
        tokenized_tables.append(rows.tokenize(model.tokenizer, count))
        if count:
            parts[OWN_TABLES][name] = rows.take(np.arange(count))
    for name in new_names:
        count = _count_validation_rows(inputs, len(new_names))
        rows = corpus[name].sample(UNTUNED_DEMONSTRATION_COUNT + count, rng)
        demonstration_indices, indices = rows.choose_demonstrations(
            UNTUNED_DEMONSTRATION_COUNT, rng
        )
        parts[NEW_TABLES][name] = rows.take(indices).with_task(
            rows.take(demonstration_indices).make_task()
        )

    is_validated = parts[OWN_TABLES] and not inputs.is_unvalidated
    sets = {
        key: ValidationSet(list(rows.values()), [part.task for part in rows.values()])
        for key, rows in parts.items()
        if rows and is_validated
    }
    count = inputs.config.demonstrations
    demonstration_counts = DEMONSTRATION_COUNTS if count is None else (count,)
    training = plan_weight_training(inputs, model, tokenized_tables, demonstration_counts, sets)
    if run := load_finished_run(inputs, training.fingerprint):
        return run
    result = training.run()
    names = {"tables": {key: list(parts[key]) for key in sets}} if sets else {}
    return GTLRun(result.apply_to(model), result.metrics, result.verdict | names)


def _prepare_table(
    inputs: GTLInputs, name: str, rows: LabeledFrame, metadata_directory: Path
) -> LabeledRows:
    path = metadata_directory / f"{name}.json"
    try:
        rows, _ = detect_structure(inputs, rows, f"{name}: ")
        labeled_rows, messages = prepare_rows(inputs, rows, path if path.exists() else None)
    except InputError as error:
        raise InputError(f"In the table {name!r}: {error}") from None
    for message in messages:
        inputs.display.log(f"{name}: {message}")
    return labeled_rows


def _choose_validation_tables(
    inputs: GTLInputs, names: list[str], requested: Collection[str] | None
) -> list[str]:
    if requested is None:
        count = 0 if inputs.is_unvalidated else len(names) // TABLES_PER_VALIDATION_TABLE
        requested = list(map(str, np.random.default_rng(inputs.seed).permutation(names)[:count]))
    if unknown := set(requested) - set(names):
        raise InputError(
            f"--validation-tables must be among {format_items(names)}, not "
            f"{format_items(sorted(unknown))}."
        )
    if set(requested) == set(names):
        raise InputError("--validation-tables leaves no table to train on.")
    if requested:
        inputs.display.log(f"For validation only: {format_items(requested)}.")
    return [name for name in names if name in requested]


def _count_validation_rows(inputs: GTLInputs, table_count: int) -> int:
    total_count = 0 if inputs.is_unvalidated else MAX_VALIDATION_ROWS
    return max(MIN_TABLE_VALIDATION_ROWS, total_count // table_count)
