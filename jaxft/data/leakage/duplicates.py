"""Detection of copied rows, as opposed to rows that are equal by chance.

A table with few possible rows repeats some of them, and new data repeats them too, so such repeats
bias no score. They come with many rows that differ in exactly one column, which give the expected
number of repeats. Copies exceed that number, or have multiplicities that no sampling produces.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, UInt64
from numpy.typing import ArrayLike
from scipy import stats

from jaxft.data.table import Features, Table

Codes = Int[np.ndarray, " rows"]
Hashes = UInt64[np.ndarray, " rows"]

SIGNIFICANCE_LEVEL = 1e-3
# Even rows of continuous measurements are assumed to repeat with this probability.
MIN_REPEAT_PROBABILITY = 1e-4
# The expected repeats assume independent columns, and dependent columns repeat more often.
DEPENDENCE_FACTOR = 4
# Test rows may come from a denser part of the distribution than the training rows.
TEST_ODDS_FACTOR = 2
# Confidence bounds of a Poisson count, in standard deviations.
COUNT_MARGIN = 3


def hash_rows(x: Features) -> Hashes:
    """Return a hash of each row of `x` that is comparable between tables."""
    # Gives -0.0 and every NaN one bit pattern.
    canonical = np.where(np.isnan(x), np.nan, x + 0.0)
    return pd.util.hash_pandas_object(pd.DataFrame(canonical), index=False).to_numpy()


def has_copies(table: Table) -> bool:
    """Return whether `table` repeats more rows than independent sampling explains."""
    _, first_indices, row_counts = np.unique(
        hash_rows(table.x), return_index=True, return_counts=True
    )
    repeated_count = int((row_counts > 1).sum())
    if repeated_count == 0:
        return False
    rates = DEPENDENCE_FACTOR * _estimate_repeat_rates(table.x)[first_indices]
    probability = float(-np.expm1(-rates).mean())
    is_frequent = _exceeds_chance(repeated_count, len(row_counts), probability)
    return is_frequent or _is_underdispersed(_hash_labeled_rows(table))


def count_leaked_rows(held_out: Table, training: Table) -> int:
    """Count the rows of `held_out` that are in `training`; 0 if chance explains that many."""
    held_out_hashes = _hash_labeled_rows(held_out)
    training_hashes = _hash_labeled_rows(training)
    shared_count = int(np.isin(held_out_hashes, training_hashes).sum())
    if shared_count == 0 or np.array_equal(np.sort(held_out_hashes), np.sort(training_hashes)):
        return shared_count

    # The rows of `held_out` are the last, and their neighbors are in either table.
    rates = _estimate_repeat_rates(np.vstack([training.x, held_out.x]))[len(training) :]
    probability = float(-np.expm1(-rates).mean())
    if not has_copies(training):
        # A new row matches a training row as often as a training row matches another.
        # That count grows in pairs, and the estimate decides only within its confidence bound.
        pair_count = pd.Series(training_hashes).duplicated(keep=False).sum() / 2
        low, high = 2 * np.array([pair_count, _get_upper_bound(pair_count)]) / len(training)
        probability = float(np.clip(probability, low, high))
    probability *= TEST_ODDS_FACTOR / (1 + (TEST_ODDS_FACTOR - 1) * probability)
    return shared_count if _exceeds_chance(shared_count, len(held_out), probability) else 0


def _hash_labeled_rows(table: Table) -> Hashes:
    return hash_rows(np.c_[table.x, table.y])


def _exceeds_chance(count: int, trial_count: int, probability: float) -> bool:
    probability = max(probability, MIN_REPEAT_PROBABILITY)
    return bool(stats.binom.sf(count - 1, trial_count, probability) < SIGNIFICANCE_LEVEL)


def _is_underdispersed(hashes: Hashes) -> bool:
    """Detect one multiplicity that is too common, as when a table is appended to itself.

    Let f[k] be the number of distinct rows that occur k times. Under independent sampling from any
    distribution, k! f[k] is log-convex in expectation: k f[k]^2 <= (k + 1) f[k - 1] f[k + 1].
    """
    row_counts = np.unique(hashes, return_counts=True)[1]
    frequencies = np.bincount(row_counts, minlength=row_counts.max() + 2)
    lower = np.maximum(frequencies - COUNT_MARGIN * np.sqrt(frequencies), 0)
    upper = _get_upper_bound(frequencies)
    k = np.arange(2, len(frequencies) - 1)
    return bool((k * lower[k] ** 2 > (k + 1) * upper[k - 1] * upper[k + 1]).any())


def _get_upper_bound(counts: ArrayLike) -> Float[np.ndarray, " *counts"]:
    return np.add(counts, COUNT_MARGIN * (np.sqrt(counts) + 1))


def _estimate_repeat_rates(x: Features) -> Float[np.ndarray, " rows"]:
    """Estimate how many other rows equal each row, from those that differ in one variable."""
    variables = _encode_variables(x)
    # A row's hash is a sum, so that subtracting a term gives the hash without that variable.
    terms = [pd.util.hash_array(codes * len(variables) + i) for i, codes in enumerate(variables)]
    hashes = np.sum(terms, axis=0, dtype=np.uint64)
    equal_counts = _count_occurrences(hashes)
    rates = np.zeros(len(x))
    for codes, term in zip(variables, terms, strict=True):
        neighbor_counts = _count_occurrences(hashes - term) - equal_counts
        value_counts = _count_occurrences(codes)
        odds = value_counts / np.maximum(len(x) - value_counts, 1)
        rates = np.maximum(rates, neighbor_counts * odds)
    return rates


def _encode_variables(x: Features) -> list[Codes]:
    """Encode the columns, joining one-hot blocks and dropping recodings of another column."""
    variables: list[Codes] = []
    is_block_open = False
    for column in x.T:
        codes = np.unique(column, return_inverse=True)[1]
        is_indicator = codes.max() == 1
        if is_indicator and is_block_open and not (variables[-1] * codes).any():
            variables[-1] = variables[-1] + codes * (variables[-1].max() + 1)
        else:
            variables.append(codes)
        is_block_open = is_indicator
    in_order_of_appearance = (pd.factorize(codes)[0] for codes in variables)
    return list({codes.tobytes(): codes for codes in in_order_of_appearance}.values())


def _count_occurrences(values: Hashes | Codes) -> Codes:
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes]
