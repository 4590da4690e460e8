"""The paper's MixedModel: rows from a Gaussian mixture, labeled by a random classifier."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxft.data.table import Features, Table
from jaxft.errors import check_positive
from jaxft.generators.base import EPISODES_PER_TABLE, FitRequest, TableSampler, add_missing_classes
from jaxft.generators.parallel import FIT_ERRORS, map_in_parallel
from jaxft.generators.sampling import Preprocessor, add_resampled_residuals, sample_from_mixtures
from jaxft.generators.search_spaces import (
    MAX_FIT_ATTEMPTS,
    choose_option,
    sample_classifier,
    sample_regressor,
)


class LabelingResult(NamedTuple):
    table: Table
    failure_count: int
    # Attempts whose labels lacked a class.
    incomplete_count: int = 0
    has_real_rows: bool = False


@dataclass(frozen=True, kw_only=True)
class Mixed:
    """Each model of a random ensemble labels the rows of one Gaussian mixture.

    Attributes:
        mixtures: The number of Gaussian mixtures.
        classifiers: The number of classifiers or regressors, and so of synthetic tables.
    """

    mixtures: int = 6
    classifiers: int = 18

    def fit(self, table: Table, request: FitRequest) -> TableSampler:
        """Fit the mixtures and the ensemble on `table`, and return a sampler of their tables."""
        check_positive(self)
        rng = np.random.default_rng(request.seed)
        preprocessor = Preprocessor.from_table(table, rng)
        row_count = EPISODES_PER_TABLE * request.rows
        feature_blocks, mixture_failure_count = sample_from_mixtures(
            preprocessor, self.mixtures, row_count, request, rng
        )
        if table.is_regression:
            label = partial(_label_with_regressor, preprocessor, feature_blocks, request.lifelike)
        else:
            label = partial(_label_with_classifier, preprocessor, feature_blocks)
        results = map_in_parallel([label] * self.classifiers, rng, request.jobs)
        counts = {
            "tables": len(results),
            "mixtures_failed": mixture_failure_count,
            "classifiers_failed": sum(result.failure_count for result in results),
            "draws_that_lost_a_class": sum(result.incomplete_count for result in results),
            "tables_given_real_rows": sum(result.has_real_rows for result in results),
        }
        return TableSampler(tuple(result.table for result in results), counts)


def _label_with_classifier(
    preprocessor: Preprocessor, feature_blocks: list[Features], rng: np.random.Generator
) -> LabelingResult:
    """Retry until the labels cover every class, or else add real rows to the best attempt."""
    real = preprocessor.table
    classes = np.unique(real.y)
    incomplete_tables: list[Table] = []
    failure_count = 0
    for _ in range(MAX_FIT_ATTEMPTS):
        x = choose_option(feature_blocks, rng)
        try:
            classifier = sample_classifier(len(classes), rng)
            classifier.fit(preprocessor.standardize(real.x), real.y)
            y = classifier.predict(preprocessor.standardize(x))
        except FIT_ERRORS:
            failure_count += 1
            continue
        table = Table(x, y, real.categorical)
        if np.isin(classes, y).all():
            return LabelingResult(table, failure_count, len(incomplete_tables))
        incomplete_tables.append(table)

    empty_table = Table(real.x[:0], real.y[:0], real.categorical)
    best = max(incomplete_tables, key=lambda table: len(np.unique(table.y)), default=empty_table)
    return LabelingResult(
        add_missing_classes(best, real), failure_count, len(incomplete_tables), has_real_rows=True
    )


def _label_with_regressor(
    preprocessor: Preprocessor,
    feature_blocks: list[Features],
    match_support: bool,
    rng: np.random.Generator,
) -> LabelingResult:
    """Label with a regressor's predictions, plus its residuals on the real rows as noise."""
    real = preprocessor.table
    real_x = preprocessor.standardize(real.x)
    real_y = preprocessor.standardize_target(real.y)
    for failure_count in range(MAX_FIT_ATTEMPTS):
        x = choose_option(feature_blocks, rng)
        try:
            regressor = sample_regressor(rng).fit(real_x, real_y)
            means = regressor.predict(preprocessor.standardize(x))
            real_means = regressor.predict(real_x)
        except FIT_ERRORS:
            continue
        if np.isfinite(means).all() and np.mean((real_means - real_y) ** 2) < real_y.var():
            y = add_resampled_residuals(means, real_means, real_y, rng)
            y = preprocessor.unstandardize_target(y, match_support=match_support)
            return LabelingResult(Table(x, y, real.categorical), failure_count)
    return LabelingResult(real, MAX_FIT_ATTEMPTS, has_real_rows=True)
