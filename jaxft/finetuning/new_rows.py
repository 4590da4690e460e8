"""Encoding of labeled rows for the evaluation of a fitted run, with the checks for leakage."""

from collections.abc import Callable, Collection

from jaxft.config import FinetuneConfig
from jaxft.data.frames import has_column
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.rows import RowStructure, encode_held_out_rows
from jaxft.data.schema import format_missing_targets
from jaxft.data.table import Table
from jaxft.data.unusual import UnusualValues, find_unusual_values
from jaxft.finetuning.saved_run import Run, check_unseen_by_base_run


def make_test_config(config: FinetuneConfig, column_names: Collection[object]) -> FinetuneConfig:
    """Return the column roles of a run's `config`. Test rows need not have groups or times."""

    def find_column(name: str | None) -> str | None:
        return name if name is not None and has_column(column_names, name) else None

    return FinetuneConfig(
        groups=find_column(config.groups),
        time_column=find_column(config.time_column),
        ignore=config.ignore,
        categorical=config.categorical,
    )


def encode_test_rows(
    run: Run, config: FinetuneConfig, rows: LabeledFrame, log: Callable[[str], object]
) -> tuple[Table, UnusualValues]:
    """Encode `rows`, and reject them if `run`, whose options are `config`, has seen them."""
    for message in format_missing_targets(rows.missing_target_count, run.schema.target.name):
        log(message)
    table = encode_held_out_rows(
        rows,
        run.predictor.context,
        run.schema,
        RowStructure(**run.metrics.get("row_structure", {})),
        role="test",
        detect_leakage=config.detect_leakage,
    )
    if config.detect_leakage:
        check_unseen_by_base_run(config.model, rows)
    return table, find_unusual_values(rows.x, table.x, run.schema, run.usual_ranges)
