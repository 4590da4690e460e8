"""Detection of the rows of a table that are totals or subtotals of other rows.

A set of candidate rows comes from a keyword, from empty fields or from a search of the sums. It is
accepted if its values match the sums of the other rows to more digits than chance explains.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxft.data.frames import has_column
from jaxft.data.parsing import ParseOptions
from jaxft.data.table import RowMask, Values
from jaxft.data.values import format_cell_location, is_text, parse_numbers, parse_text
from jaxft.errors import InputError, format_items, format_option

KEYWORD = (
    r"(grand |sub-? ?)?tota(l|ls|le|al|ux)|sum|summa|suma|somme|(zwischen|gesamt)?summe|"
    r"(ins)?gesamt|(gesamt|teil)ergebnis|итого|всего|合计|合計|总计|小计|小計"
)
TOTAL_LABEL = re.compile(rf"({KEYWORD})\b.{{0,30}}|.{{0,40}}\b({KEYWORD}):?|all", re.IGNORECASE)
# A total has at least this many nonzero terms.
MIN_TERM_COUNT = 2
# The matching digits that a set of candidates needs, by how it was found.
MIN_DIGITS_WITH_KEYWORD = 1.5
MIN_DIGITS_WITHOUT_KEYWORD = 3.0
# For a row with a keyword or empty fields that is also an outlier.
MIN_DIGITS_OF_OUTLIER = 0.5
# An outlier is over this many times as large as any other value.
MIN_OUTLIER_RATIO = 2
# The sums of the rows above, of the rows below and of all rows.
SUMS_PER_CANDIDATE = 3
# A keyword in more than this fraction of the rows is a category, unless the sums match.
MAX_KEYWORD_FRACTION = 0.1


class TotalRowsError(InputError):
    """Rows with a target are totals. `read_labeled_frame` rebuilds the message with line numbers.

    Attributes:
        is_total: The mask of those rows.
        description: The first sentence of the message.
        alternative: The last sentence of the message, or "".
    """

    is_total: RowMask
    description: str
    alternative: str


class _ParsedColumn(NamedTuple):
    # 0 for every value that is not a finite number.
    numbers: Values
    is_empty: RowMask
    has_keyword: RowMask


def check_no_totals(
    features: pd.DataFrame,
    labels: pd.Series,
    has_target: RowMask,
    options: ParseOptions,
    categorical: Collection[str],
) -> None:
    """Raise `TotalRowsError` if a row with a target is a total of other rows.

    Args:
        features: The input columns of all rows.
        labels: The target of all rows.
        has_target: The rows whose target is not missing.
        options: How text is parsed.
        categorical: The columns in which a recurring keyword is a category.
    """
    if not has_target.any():
        return
    table = features.set_axis(list(map(str, features.columns)), axis=1)
    target = labels.set_axis(table.index)
    table.insert(table.shape[1], str(labels.name or "y"), target, allow_duplicates=True)
    declared_indices = [
        index for index, name in enumerate(table.columns) if has_column(categorical, name)
    ]
    is_total = find_total_rows(table, options, declared_indices) & has_target
    if not is_total.any():
        return
    location = format_cell_location(table.iloc[:, -1], is_total.argmax())
    others = f" ({is_total.sum()} total rows found)" if is_total.sum() > 1 else ""
    description = f"The row with the target {location} is a total of other rows{others}."
    empty_masks = [_parse_column(values, options).is_empty for _, values in table[is_total].items()]
    complete_row_count = np.count_nonzero(~np.any(empty_masks, axis=0))
    alternative = ""
    if complete_row_count > 1:
        option = format_option("categorical")
        alternative = f" If a word like Total is a category, list its column in {option}."
    advice = f"Drop the rows with the index {format_items(table.index[is_total])}."
    error = TotalRowsError(f"{description} {advice}{alternative}")
    error.is_total = is_total
    error.description = description
    error.alternative = alternative
    raise error


def find_total_rows(
    table: pd.DataFrame, options: ParseOptions, declared_indices: Collection[int] = ()
) -> RowMask:
    """Return a mask of the total rows of `table`, whose last column is the target.

    A keyword that recurs in complete rows is a category if `declared_indices` has its column.
    """
    columns = []
    is_empty = np.empty(table.shape, bool)
    keyword_masks = {}
    for index, (_, values) in enumerate(table.items()):
        numbers, is_empty[:, index], has_keyword = _parse_column(values, options)
        if np.count_nonzero(numbers) > 2:
            columns.append(_NumericColumn(numbers))
        if has_keyword.any():
            keyword_masks[index] = has_keyword
    empty_counts = is_empty.sum(axis=1, where=is_empty.mean(axis=0) < 0.5)
    parsed_index = _parse_column(pd.Series(table.index.to_flat_index()), ParseOptions())
    if parsed_index.has_keyword.any():
        keyword_masks[table.shape[1]] = parsed_index.has_keyword

    is_total = np.zeros(len(table), bool)
    is_category = np.zeros(len(table), bool)
    for index, has_keyword in keyword_masks.items():
        is_complete = has_keyword & (empty_counts == 0)
        if index in declared_indices and is_complete.sum() > 1:
            is_category |= is_complete
        for candidates in (has_keyword, has_keyword & ~is_complete):
            if _match_sums(columns, candidates, MIN_DIGITS_WITH_KEYWORD).any():
                is_total |= candidates
                break
        if has_keyword.sum() <= max(1, MAX_KEYWORD_FRACTION * len(table)):
            other_features = is_empty[:, :-1][:, np.arange(table.shape[1] - 1) != index]
            is_total |= _find_summary_rows(columns, other_features, has_keyword)
    for candidates in (empty_counts > 0, empty_counts == max(1, empty_counts.max())):
        is_total |= _match_sums(columns, candidates, MIN_DIGITS_WITHOUT_KEYWORD)
    searched = {mask.tobytes(): mask for column in columns for mask in column.search_totals()}
    for candidates in searched.values():
        is_total |= _match_sums(columns, candidates, MIN_DIGITS_WITHOUT_KEYWORD, was_searched=True)
    return is_total & ~is_category


class _NumericColumn:
    """A column's numbers, with 0 for every other value."""

    def __init__(self, values: Values) -> None:
        self.values = values
        # The unit of the last written digit, or the precision of a sum of floats.
        smallest = max(1e-9 * np.abs(values).max(), 1e-150)
        units = (10.0**exponent for exponent in range(6, -10, -1))
        divisors = (
            unit for unit in units if unit > smallest and _is_multiple(values, unit, smallest / 100)
        )
        self.resolution = next(divisors, smallest)

    def count_matching_digits(self, candidates: RowMask) -> Float[np.ndarray, " candidates"]:
        """Compare each candidate with the sum of the rows above it, below it, and of all rows.

        Returns 0 where none matches, and throughout unless most of the candidates match.
        """
        terms = np.where(candidates, 0, self.values)
        totals = self.values[candidates]
        starts = np.r_[0, np.flatnonzero(candidates) + 1]

        def reduce_blocks(function: np.ufunc, values: np.ndarray) -> np.ndarray:
            # Each block ends with a candidate or the padding, so none is empty.
            blocks = function.reduceat(np.r_[values, 0], starts)
            return np.array(np.broadcast_arrays(blocks[:-1], blocks[1:], function.reduce(blocks)))

        sizes = reduce_blocks(np.add, terms != 0)
        errors = np.abs(reduce_blocks(np.add, terms) - totals)
        rounding_errors = self.resolution * np.floor(np.sqrt(sizes) / 2) + self.resolution / 2
        is_close = errors <= np.maximum(rounding_errors, 0.01 * np.abs(totals))
        # A repeated extreme value, such as 999999, matches the digits of any sum that it dominates.
        remainders = reduce_blocks(np.add, np.abs(terms)) - reduce_blocks(np.maximum, np.abs(terms))
        magnitudes = np.minimum(np.abs(totals), 10 * remainders)
        ratios = magnitudes / np.maximum(self.resolution, 2 * errors)
        digits = np.log10(np.where(is_close & (sizes >= MIN_TERM_COUNT), ratios, 1).clip(1))
        # Subtotals are all below their rows or all above them, so only one direction counts.
        best = max(digits[[0, 2]].max(axis=0), digits[[1, 2]].max(axis=0), key=np.sum)
        # The subtotal of a single row, or of zeros, is evidence neither for nor against.
        is_trivial = (best == 0) & (errors[:2] <= self.resolution / 2).any(axis=0)
        is_majority = 2 * np.count_nonzero(best) > np.count_nonzero(~is_trivial)
        return best if is_majority else np.zeros_like(best)

    def compute_outlier_ratios(self, candidates: RowMask) -> Float[np.ndarray, " candidates"]:
        """Divide each candidate's magnitude by the largest magnitude of the other rows."""
        magnitudes = np.abs(self.values)
        return magnitudes[candidates] / magnitudes[~candidates].max(initial=self.resolution)

    def search_totals(self) -> Iterator[RowMask]:
        """Yield a row that equals the sum of all others, and rows that end or start each block."""
        errors = np.abs(2 * self.values - self.values.sum())
        index = errors.argmin()
        if errors[index] <= 1e-3 * abs(self.values[index]) and self.values[index]:
            yield np.arange(len(errors)) == index
        for step in (1, -1):
            candidates = self._search_subtotals(self.values[::step])
            if candidates.sum() > 1 and candidates[-1]:
                yield candidates[::step]

    def _search_subtotals(self, values: Values) -> RowMask:
        candidates = np.zeros(len(values), bool)
        prefix_sums = values.cumsum()
        # A subtotal equals the sum of its block, so these are the prefix sums before the block.
        starts = np.where(values == 0, np.inf, prefix_sums - 2 * values)
        start = 0
        window = 64
        while start + MIN_TERM_COUNT < len(values):
            first = start + MIN_TERM_COUNT
            offset = prefix_sums[start - 1] if start else 0
            matches = np.abs(starts[first : first + window] - offset) <= self.resolution / 2
            if matches.any():
                start = first + int(matches.argmax()) + 1
                candidates[start - 1] = True
                window = 64
            elif first + window < len(values):
                window *= 4
            else:
                break
        if start == len(values) - 1:
            candidates[-1] = abs(values[-1] - values[candidates].sum()) <= self.resolution / 2
        return candidates


def _match_sums(
    columns: list[_NumericColumn],
    candidates: RowMask,
    min_digits: float,
    *,
    was_searched: bool = False,
) -> RowMask:
    """Return the `candidates` that match a sum, if together they match `min_digits` digits."""
    is_match = np.zeros(len(candidates), bool)
    if not 0 < 2 * candidates.sum() <= len(candidates):
        return is_match
    digit_count = 0.0
    for column in columns:
        digits = column.count_matching_digits(candidates)
        if not digits.any():
            continue
        outlier_ratio = column.compute_outlier_ratios(candidates)[digits > 0].min()
        # A repeating pattern, such as the doses 10, 20, 30, is evidence only once.
        _, distinct = np.unique(column.values[candidates], return_index=True)
        # Each comparison is an opportunity for a chance match, and costs digits.
        evidence = digits[distinct].sum() - np.log10(len(columns))
        if outlier_ratio > MIN_OUTLIER_RATIO:
            evidence += np.log10(outlier_ratio)
            if not was_searched and digits.max() >= MIN_DIGITS_OF_OUTLIER:
                evidence = max(evidence, min_digits)
        else:
            evidence -= np.log10(SUMS_PER_CANDIDATE)
            if was_searched:
                block_size = len(candidates) / len(digits)
                evidence -= np.log10(len(candidates)) + (len(distinct) - 1) * np.log10(block_size)
        if evidence > 0:
            digit_count += evidence
            is_match[candidates] |= digits > 0
    return is_match & (digit_count >= min_digits)


def _find_summary_rows(
    columns: list[_NumericColumn], is_empty: Bool[np.ndarray, "rows features"], has_keyword: RowMask
) -> RowMask:
    """Find totals whose terms were filtered or reordered: mostly empty, or as large as a sum."""
    if has_keyword.all():
        return ~has_keyword
    is_required = is_empty[~has_keyword].mean(axis=0) < 0.05
    is_summary = 2 * is_empty[:, is_required].sum(axis=1) > max(1, is_required.sum())
    for column in columns:
        terms = np.abs(column.values[~has_keyword])
        if terms.sum() > 10 * terms.max():
            is_summary |= np.abs(column.values) > 0.9 * terms.sum()
    return has_keyword & is_summary


def _parse_column(values: pd.Series, options: ParseOptions) -> _ParsedColumn:
    if not is_text(values):
        numbers = parse_numbers(values) if values.dtype.kind in "iuf" else np.zeros(len(values))
        no_keyword = np.zeros(len(values), bool)
        return _ParsedColumn(_zero_nonfinite(numbers), values.isna().to_numpy(bool), no_keyword)
    values = options.mask_missing(values)
    numbers, units = options.parse_quantities(str(values.name), values)
    text = parse_text(values)
    words = text[np.isnan(numbers) | (units != "")].dropna()
    # Arrow's search is much faster than `re`, but knows only the word boundaries of ASCII.
    words = words[words.str.match(rf"(?s).*({KEYWORD}|all)", case=False)].unique()
    has_keyword = text.isin(list(filter(TOTAL_LABEL.fullmatch, words))).to_numpy(bool)
    return _ParsedColumn(_zero_nonfinite(numbers), text.isna().to_numpy(bool), has_keyword)


def _zero_nonfinite(numbers: Values) -> Values:
    # The bound keeps sums finite.
    return np.where(np.abs(numbers) < 1e150, numbers, 0.0)


def _is_multiple(values: Values, unit: float, tolerance: float) -> bool:
    return bool((np.abs(values - unit * np.round(values / unit)) <= tolerance).all())
