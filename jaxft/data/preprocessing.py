"""Views: the preprocessing of an ensemble's members. Every statistic comes from the context rows.

Saved runs store unprocessed rows, so the results of these functions must never change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxft.data.derived import fit_category_ranks, fit_components
from jaxft.data.outliers import clip_features, find_feature_bounds
from jaxft.data.scalers import Matrix, MatrixTransform, ScalerFactory, fit_min_max_scaler
from jaxft.data.scores import count_scores, fit_scores
from jaxft.data.splits import permute_with_class_coverage
from jaxft.data.table import Features, RowIndices, Table, Values, compute_mean_and_std

ColumnTransform = Callable[[Values], Values]

SOFT_CLIP_Z_SCORE = 12
# View `FIRST_ROBUST_VIEW + k` is view k with extreme values clipped.
FIRST_ROBUST_VIEW = 100
# View `FIRST_DERIVED_VIEW + k` is view k with derived columns.
FIRST_DERIVED_VIEW = 200
# Of the copies and principal components that a view adds: one for each numeric column.
MAX_COPY_COUNT = 20
PLAIN_VIEW_COUNT = 8
# Each is up to twice as wide as a plain one.
DERIVED_VIEW_COUNT = 4


def fit_quantile_transform(observed: Values) -> ColumnTransform:
    """Return the interpolated empirical CDF of the finite values `observed`. Ties count half."""
    distinct, counts = np.unique(observed, return_counts=True)
    return partial(np.interp, xp=distinct, fp=(counts.cumsum() - counts / 2) / len(observed))


def fit_soft_clip_transform(observed: Values) -> ColumnTransform:
    """Return a transform to z-scores that grow logarithmically beyond `SOFT_CLIP_Z_SCORE`."""
    # Outliers inflate the standard deviation, so a second pass estimates it without them.
    mean, std = compute_mean_and_std(observed)
    inliers = observed[np.abs(observed - mean) <= SOFT_CLIP_Z_SCORE * std]
    if len(inliers) == 0 or np.ptp(inliers) == 0:
        return lambda values: values
    mean, std = compute_mean_and_std(inliers)

    def clip(values: Values) -> Values:
        z = (values - mean) / std
        clipped = np.clip(z, -SOFT_CLIP_Z_SCORE, SOFT_CLIP_Z_SCORE)
        return clipped + np.sign(z) * np.log1p(np.abs(z - clipped))

    return clip


def _apply_column_transforms(x: Features, transforms: dict[int, ColumnTransform]) -> Features:
    x = x.astype(np.float64)
    for index, transform in transforms.items():
        is_finite = np.isfinite(x[:, index])
        x[is_finite, index] = transform(x[is_finite, index])
    return x


class OutputCode(NamedTuple):
    """An assignment of classes to the network's outputs.

    Attributes:
        codes: The output index of each class.
        class_mask: The classes with an output of their own. The others have the last code.
    """

    codes: Int[np.ndarray, " classes"]
    class_mask: Bool[np.ndarray, " classes"]


class FittedView(NamedTuple):
    """A view's float32 input to the network for one context, and its transform for queries."""

    context: Matrix
    transform: MatrixTransform


@dataclass(frozen=True)
class View:
    """A column order, a class order and a feature transform. View 0 is the identity.

    Saved runs identify their views by `number`, so the meaning of a number must never change.
    """

    number: int

    @property
    def index(self) -> int:
        """Selects the column order, the class order and the transform."""
        return self.number % FIRST_ROBUST_VIEW

    @property
    def is_derived(self) -> bool:
        """Whether the view adds columns, and ranks categories."""
        return self.number >= FIRST_DERIVED_VIEW

    @property
    def is_clipping(self) -> bool:
        """False for a plain view of odd index, whose quantiles are robust without clipping."""
        is_robust = self.number % FIRST_DERIVED_VIEW >= FIRST_ROBUST_VIEW
        return is_robust and (self.is_derived or self.index % 2 == 0)

    def count_features(self, context: Table) -> int:
        """Return the most columns that the view gives for `context`."""
        added_count = _count_copies(context) + count_scores(context)
        return context.x.shape[1] + self.is_derived * added_count

    def fit(self, context: Table, scaling: ScalerFactory = fit_min_max_scaler) -> FittedView:
        """Fit the preprocessing of this view.

        Args:
            context: The rows from which every statistic is computed.
            scaling: Fits the backbone's scaler, which comes last and may drop or combine columns.
        """
        if self.is_clipping:
            bounds = find_feature_bounds(context)
            clipped = replace(context, x=clip_features(context.x, bounds))
            fitted = View(self.number - FIRST_ROBUST_VIEW).fit(clipped, scaling)
            return fitted._replace(transform=lambda x: fitted.transform(clip_features(x, bounds)))

        if self.is_derived:
            x_context, transform = self._derive_columns(context)
        else:
            transforms = _fit_numeric_transforms(context, self.index) if self.index else {}
            transform = partial(_apply_column_transforms, transforms=transforms)
            x_context = transform(context.x)
        order = np.arange(x_context.shape[1])
        scale = scaling(x_context, np.isin(order, np.flatnonzero(context.categorical)))
        if self.index > 0:
            # NumPy's legacy generator gives the same stream in every release.
            order = np.random.RandomState(self.index).permutation(len(order))

        def scale_and_permute(x: Matrix) -> Matrix:
            scaled = scale(x)
            return scaled[:, order[order < scaled.shape[1]]].astype(np.float32)

        return FittedView(scale_and_permute(x_context), lambda x: scale_and_permute(transform(x)))

    def sample_context(self, table: Table, row_count: int) -> RowIndices:
        """Select up to `row_count` rows, with every class. Views overlap as little as they can."""
        if len(table) <= row_count:
            return np.arange(len(table))
        order = permute_with_class_coverage(table.strata, np.random.RandomState(0))
        required, rest = np.split(order, [len(np.unique(table.strata))])
        sampled = np.roll(rest, -self.index * row_count)[: row_count - len(required)]
        return np.sort(np.concatenate([required, sampled]))

    def make_output_codes(self, class_count: int, max_classes: int) -> list[OutputCode]:
        """Assign `class_count` classes to a network with `max_classes` outputs.

        Returns:
            One code if the outputs suffice. Otherwise one for each block of classes, which
            distinguishes the block's classes from each other and from the rest.
        """
        shift, is_reversed = divmod(self.index, 2)
        classes = np.arange(class_count)
        codes = np.roll(classes[::-1] if is_reversed else classes, shift)
        if class_count <= max_classes:
            return [OutputCode(codes, np.ones(class_count, bool))]
        output_codes = []
        for block in np.array_split(classes, math.ceil(class_count / (max_classes - 1))):
            class_mask = np.isin(codes, block)
            block_codes = np.where(class_mask, codes - block[0], len(block))
            output_codes.append(OutputCode(block_codes, class_mask))
        return output_codes

    def _derive_columns(self, context: Table) -> tuple[Matrix, MatrixTransform]:
        """Follow the features with copies under the other transform, components and scores."""
        apply_own, apply_other = (
            partial(_apply_column_transforms, transforms=_fit_numeric_transforms(context, index))
            for index in (self.index, self.index + 1)
        )
        ranks = fit_category_ranks(context)
        transformed = replace(context, x=apply_own(context.x))
        scores = fit_scores(transformed, self.index)
        numeric_indices = np.flatnonzero(~context.categorical)
        # In every second pair of views, components replace half of the copies.
        component_count = _count_copies(context) // 2 * (self.index // 2 % 2)
        copy_count = _count_copies(context) - component_count
        copied = np.sort(
            np.random.RandomState(self.index).permutation(numeric_indices)[:copy_count]
        )
        compute_components = fit_components(transformed.x[:, numeric_indices], component_count)

        def derive(x: Matrix, score_columns: Matrix | None = None) -> Matrix:
            own = apply_own(x)
            return np.hstack(
                [
                    _apply_column_transforms(own, ranks),
                    apply_other(x)[:, copied],
                    compute_components(own[:, numeric_indices]),
                    scores.predict(own) if score_columns is None else score_columns,
                ]
            )

        return derive(context.x, scores.context), derive


def _count_copies(context: Table) -> int:
    return min(int((~context.categorical).sum()), MAX_COPY_COUNT)


def _fit_numeric_transforms(context: Table, view_index: int) -> dict[int, ColumnTransform]:
    fit_transform = fit_quantile_transform if view_index % 2 else fit_soft_clip_transform
    transforms = {}
    for index, column in enumerate(context.x.T):
        observed = column[np.isfinite(column)]
        if len(observed) and not context.categorical[index]:
            transforms[index] = fit_transform(observed)
    return transforms


IDENTITY = View(0)


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """The fields of `FinetuneConfig` that a saved run needs in order to predict."""

    robust_scaling: bool = True
    allow_negative: bool = False
    derived_columns: bool = True
    # A member of a larger table reads its own sample of this many rows.
    context_rows: int = 10_000

    def get_plain_view(self, index: int) -> View:
        """Return view `index`, or its robust variant if `robust_scaling` is true."""
        return View(index + self.robust_scaling * FIRST_ROBUST_VIEW)

    def get_view(self, index: int) -> View:
        """Return `get_plain_view(index)`, with derived columns if `derived_columns` is true."""
        return View(self.get_plain_view(index).number + self.derived_columns * FIRST_DERIVED_VIEW)

    def list_untuned_views(self) -> list[View]:
        """List the views of the untuned predictor."""
        view_count = DERIVED_VIEW_COUNT if self.derived_columns else PLAIN_VIEW_COUNT
        return list(map(self.get_view, range(view_count)))

    def get_floor(self, context: Table) -> float:
        """Return the lower bound of the means and quantiles predicted from `context`."""
        is_non_negative = context.is_regression and context.y.min() >= 0
        return 0.0 if is_non_negative and not self.allow_negative else -math.inf


DEFAULT_OPTIONS = PredictionOptions()
