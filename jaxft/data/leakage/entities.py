"""Detection of the column that identifies an entity with several rows, such as a patient."""

import re
from enum import IntEnum

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy import stats

from jaxft.data.table import Features
from jaxft.data.values import normalize_categories, normalize_values, parse_numbers

Codes = Int[np.ndarray, " rows"]

IDENTIFIER_SUFFIX = r"(id|uuid|no|nr|num|number|key|code|name)"
INDIVIDUAL_NAME = re.compile(
    r"(patient|subject|participant|respondent|person|individual|customer|client|user|account"
    rf"|employee|student|household|animal|speaker)[ _.-]?{IDENTIFIER_SUFFIX}?\.?|mrn",
    re.IGNORECASE,
)
# "id" as a word of its own, which "humid" and "valid" lack.
IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid)([ _.-].*)?)|.*[a-z](ID|Id)")
# A serial number after a prefix, as in "P013"; or a hash, UUID or e-mail address.
SERIAL_NUMBER = re.compile(r"(\D+)\d+")
OPAQUE_IDENTIFIER = re.compile(r"(?=.*\d)(?=.*[a-f])[\da-f-]{8,}|\S+@\S+")
MIN_INDIVIDUAL_COUNT = 10
MIN_ENTITY_COUNT = 20
# A more frequent value is a category or a placeholder.
MAX_ENTITY_FRACTION = 0.25
# Unnamed integers count as identifiers only if they fill this fraction of their range.
MIN_INTEGER_DENSITY = 0.95
# The maximum ratio of the distance within entities to the distance between entities.
MAX_DISTANCE_RATIO = 0.5
MAX_COMPARED_FEATURES = 20


class Evidence(IntEnum):
    """Why a column looks like an identifier; higher is stronger."""

    NONE = 0
    SIMILAR_ROWS = 1
    IDENTIFIER = 2
    INDIVIDUAL = 3


def find_entity_column(candidates: pd.DataFrame, features: pd.DataFrame) -> str | None:
    """Find the column of `candidates` whose repeated values identify entities.

    Args:
        candidates: Columns as the user gave them.
        features: The encoded features of the same rows, by column name.

    Returns:
        The name with the strongest evidence and, among those, the fewest entities; or None.
    """
    ranking = {}
    for name, series in candidates.items():
        evidence = _assess_column(str(name), series, features)
        if evidence:
            ranking[str(name)] = (evidence, -series.nunique())
    return max(ranking, key=ranking.__getitem__, default=None)


def _assess_column(name: str, series: pd.Series, features: pd.DataFrame) -> Evidence:
    # Normalizing the text is slow, so most columns are ruled out first.
    if not MIN_INDIVIDUAL_COUNT <= series.nunique() < series.count():
        return Evidence.NONE
    numbers = parse_numbers(series)
    numbers = numbers[np.isfinite(numbers)]
    is_numeric = 2 * len(numbers) > len(series)
    if is_numeric and (numbers % 1).any():
        return Evidence.NONE
    is_dense = is_numeric and len(np.unique(numbers)) >= MIN_INTEGER_DENSITY * (np.ptp(numbers) + 1)
    has_identifier_name = bool(IDENTIFIER_NAME.fullmatch(name))
    has_individual_name = bool(INDIVIDUAL_NAME.fullmatch(name))
    if is_numeric and not (is_dense or has_identifier_name or has_individual_name):
        return Evidence.NONE

    normalized_values = normalize_categories(normalize_values(series))
    row_counts = normalized_values.value_counts()
    if not 1 < max(row_counts, default=0) <= MAX_ENTITY_FRACTION * len(series):
        return Evidence.NONE
    if has_individual_name:
        return Evidence.INDIVIDUAL
    # A category has more rows for each value than it has values.
    if len(row_counts) < max(MIN_ENTITY_COUNT, np.sqrt(len(series))):
        return Evidence.NONE
    if has_identifier_name or _has_identifier_values(row_counts.index.to_series()):
        return Evidence.IDENTIFIER
    codes = pd.factorize(parse_numbers(series) if is_numeric else normalized_values, sort=True)[0]
    other_features = features.drop(columns=name, errors="ignore").to_numpy()
    return Evidence.SIMILAR_ROWS if _has_similar_rows(codes, other_features) else Evidence.NONE


def _has_identifier_values(normalized_values: pd.Series) -> bool:
    matches = [SERIAL_NUMBER.fullmatch(value) for value in normalized_values]
    prefixes = {match[1] if match else None for match in matches}
    is_serial = len(prefixes) == 1 and None not in prefixes
    return is_serial or all(OPAQUE_IDENTIFIER.fullmatch(value) for value in normalized_values)


def _has_similar_rows(codes: Codes, x: Features) -> bool:
    """Compare rows of one code with rows of adjacent codes, which are similar for a measurement."""
    # Copies are similar regardless of the column.
    is_distinct = ~pd.DataFrame(np.c_[codes, x[:, :MAX_COMPARED_FEATURES]]).duplicated().to_numpy()
    indices = np.flatnonzero(is_distinct & (codes >= 0))
    # Shuffled, since adjacent rows of a sorted file are similar.
    indices = np.random.default_rng(0).permutation(indices)
    indices = indices[np.argsort(codes[indices], kind="stable")]
    is_same_entity = np.diff(codes[indices]) == 0
    if x.shape[1] == 0 or min(is_same_entity.sum(), (~is_same_entity).sum()) < MIN_ENTITY_COUNT - 1:
        return False
    ranks = stats.rankdata(np.nan_to_num(x[indices, :MAX_COMPARED_FEATURES]), axis=0)
    distances = np.abs(np.diff(ranks, axis=0))
    within = distances[is_same_entity].mean(axis=0)
    between = distances[~is_same_entity].mean(axis=0)
    return bool((within < MAX_DISTANCE_RATIO * between).mean() > 0.5)
