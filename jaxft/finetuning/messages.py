"""Messages about the defaults that acted on a table, each with the option that overrides it."""

from itertools import compress

import numpy as np

from jaxft.data.outliers import clip_target, find_feature_bounds
from jaxft.data.preprocessing import PredictionOptions
from jaxft.data.schema import Schema
from jaxft.data.table import Table
from jaxft.errors import format_items, format_option


def format_bound_messages(schema: Schema, table: Table, options: PredictionOptions) -> list[str]:
    """Describe the clipping of extreme values in `table`, the zero floor and the context size."""
    messages = []
    if options.robust_scaling:
        is_clipped = np.isfinite(find_feature_bounds(table)).any(axis=1)
        names = [column.name for column in compress(schema.features, is_clipped)]
        if not np.array_equal(clip_target(table), table.y):
            names.append(schema.target.name)
        if names:
            messages.append(
                f"Extreme values of {format_items(names)} are clipped, as they would flatten "
                f"the others. To keep them, pass {format_option('robust_scaling', False)}."
            )
    if options.get_floor(table) == 0:
        messages.append(
            f"No value of {schema.target.name!r} is negative, so no prediction will be. "
            f"To remove that bound, pass {format_option('allow_negative', True)}."
        )
    if len(table) > options.context_rows:
        messages.append(
            f"Each view predicts from its own {options.context_rows:,} of the {len(table):,} rows "
            f"(see {format_option('context_rows')})."
        )
    return messages
