"""The predictor: a base model, its context rows, and an ensemble of weighted members."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from jaxft import runtime
from jaxft.data.histogram import HistogramDistribution
from jaxft.data.outliers import clip_target
from jaxft.data.preprocessing import DEFAULT_OPTIONS, IDENTITY, OutputCode, PredictionOptions, View
from jaxft.data.quantiles import convert_quantiles_to_probabilities
from jaxft.data.table import Features, Labels, Probabilities, Table
from jaxft.errors import InputError, format_option
from jaxft.metrics import Predictions, compute_predictive_statistics
from jaxft.models.base import Params
from jaxft.models.inference import PrefilledModel
from jaxft.models.model import Model
from jaxft.progress import track_progress

# The fraction of the untuned predictor's views that label synthetic rows.
PSEUDO_LABEL_VIEW_FRACTION = 0.25
# Each view copies its query rows, so the rows are predicted in chunks.
MAX_CHUNK_ROWS = 4096
MAX_CHUNK_LOGITS = 2**21

# Class probabilities of shape (rows, classes), or predictive means of shape (rows,).
PointPredictions = Float[np.ndarray, "rows *classes"]


class Member(NamedTuple):
    """One member of an ensemble: the network under one preprocessing view."""

    view: View
    weight: float = 1.0
    # Added to the base parameters. None in an untuned member.
    delta: Params | None = None


class _PrefilledMember(NamedTuple):
    # One for each output code. A regressor has one model and no output codes.
    models: list[PrefilledModel]
    transform: Callable[[Features], Features]
    output_codes: list[OutputCode]
    weight: float


@dataclass(frozen=True, eq=False)
class Predictor:
    """Predicts encoded rows of shape (rows, features) by the weighted mean of its `members`."""

    base: Model
    context: Table
    members: tuple[Member, ...]
    options: PredictionOptions
    # Up to `max_padded_flops`, the context is padded to this many rows, to share compiled code.
    shared_row_count: int = 0

    @classmethod
    def from_base_model(cls, base: Model, context: Table, options: PredictionOptions) -> Self:
        """Create the untuned predictor."""
        return cls.from_members(base, context, (), 0.0, options)

    @classmethod
    def from_members(
        cls,
        base: Model,
        context: Table,
        tuned: Sequence[Member],
        tuned_weight: float,
        options: PredictionOptions,
    ) -> Self:
        """Divide `tuned_weight` equally among `tuned`, and the remainder among untuned members."""
        untuned = list(map(Member, options.list_untuned_views()))
        members = [
            member._replace(weight=group_weight / len(group))
            for group, group_weight in ((tuned, tuned_weight), (untuned, 1 - tuned_weight))
            for member in group
            if group_weight > 0
        ]
        return cls(base, context, tuple(members), options)

    @property
    def tuned_members(self) -> tuple[Member, ...]:
        """The members that have a parameter delta."""
        return tuple(member for member in self.members if member.delta is not None)

    @property
    def is_prefilled(self) -> bool:
        """Whether the members' KV caches exist already."""
        return "_prefilled_members" in vars(self)

    @cached_property
    def context_targets(self) -> Labels:
        """The targets that the network receives, before standardization."""
        return clip_target(self.context) if self.options.robust_scaling else self.context.y

    def predict_probabilities(self, x: Features) -> Probabilities:
        """Return shape (rows, classes of the context) or, for a regressor, (rows, bins)."""
        borders = self.base.borders
        output_count = len(self._classes) if borders is None else len(borders) - 1
        total = np.zeros((len(x), output_count))
        chunk_size = min(MAX_CHUNK_ROWS, MAX_CHUNK_LOGITS // output_count)
        chunks = _make_slices(len(x), chunk_size)
        for members in self._iterate_member_batches():
            for chunk in track_progress(chunks, "predicting rows"):
                predict = partial(self._predict_member, x[chunk])
                total[chunk] += sum(_map_in_threads(predict, members, "predicting views"))
        return total / sum(member.weight for member in self.members)

    def predict_points(self, x: Features) -> PointPredictions:
        """Return the class probabilities or, for a regressor, each row's predictive mean."""
        if not self.context.is_regression:
            return self.predict_probabilities(x)
        return self.predict_mean_and_quantiles(x, ())[:, 0]

    def predict_mean_and_quantiles(
        self, x: Features, levels: Sequence[float]
    ) -> Float[np.ndarray, "rows 1+levels"]:
        """Return a column for the predictive mean, then one for each quantile in `levels`."""
        check_quantile_levels(levels)

        def summarize(probabilities: Probabilities, _: slice) -> np.ndarray:
            quantiles = [self._distribution.quantile(probabilities, level) for level in levels]
            return np.column_stack([self._distribution.mean(probabilities), *quantiles])

        return np.maximum(
            self._summarize_in_chunks(x, summarize), self.options.get_floor(self.context)
        )

    def predict_for_scoring(self, table: Table) -> Predictions:
        """Return the predictions for `table` in the form that `jaxft.metrics` scores."""
        if not self.context.is_regression:
            return self.predict_probabilities(table.x)

        def summarize(probabilities: Probabilities, chunk: slice) -> Predictions:
            return compute_predictive_statistics(self._distribution, probabilities, table.y[chunk])

        return self._summarize_in_chunks(table.x, summarize)

    def _summarize_in_chunks(
        self, x: Features, summarize: Callable[[Probabilities, slice], np.ndarray]
    ) -> np.ndarray:
        """The bin probabilities of all the rows might not fit in memory."""
        chunks = _make_slices(max(1, len(x)), MAX_CHUNK_ROWS)
        return np.concatenate(
            [
                summarize(self.predict_probabilities(x[chunk]), chunk)
                for chunk in track_progress(chunks, "predicting chunks")
            ]
        )

    @cached_property
    def _distribution(self) -> HistogramDistribution:
        return HistogramDistribution.from_targets(
            self.context_targets, np.asarray(self.base.borders)
        )

    @cached_property
    def _classes(self) -> Labels:
        return np.unique(self.context.y)

    def _make_output_codes(self, view: View) -> list[OutputCode]:
        if self.context.is_regression:
            return []
        return view.make_output_codes(len(self._classes), self.base.backbone.max_classes)

    def _predict_member(self, x: Features, member: _PrefilledMember) -> Probabilities:
        x = member.transform(x)
        outputs = [self._compute_probabilities(model, x) for model in member.models]
        return member.weight * _decode(outputs, member.output_codes)

    def _compute_probabilities(self, model: PrefilledModel, x: Features) -> Probabilities:
        outputs = model.compute_logits(x).astype(float)
        if self.base.backbone.predicts_quantiles:
            return convert_quantiles_to_probabilities(outputs)
        return softmax(outputs / self.base.backbone.temperature, axis=1)

    def _iterate_member_batches(self) -> Iterator[list[_PrefilledMember]]:
        """Give all members as one cached batch, or singly if their KV caches exceed the budget."""
        if self.is_prefilled or self._estimate_kv_cache_bytes() <= runtime.get_kv_cache_budget():
            yield self._prefilled_members
        else:
            for member in track_progress(self.members, "views"):
                yield [self._prefill(member, None, self.base.params)]

    def _estimate_kv_cache_bytes(self) -> int:
        row_count = min(len(self.context), self.options.context_rows)
        feature_count = max(member.view.count_features(self.context) for member in self.members)
        model_count = len(self.members) * max(1, len(self._make_output_codes(IDENTITY)))
        costs = self.base.backbone.estimate_costs(row_count, feature_count)
        return row_count * costs.kv_cache_bytes * model_count

    @cached_property
    def _prefilled_members(self) -> list[_PrefilledMember]:
        # The untuned members on a device share one copy of the base parameters.
        devices = runtime.get_inference_devices()[: len(self.members)]
        replicas = [(device, jax.device_put(self.base.params, device)) for device in devices]
        tasks = list(zip(self.members, cycle(replicas)))
        return _map_in_threads(
            lambda task: self._prefill(task[0], *task[1]), tasks, "prefilling KV caches"
        )

    def _prefill(
        self,
        member: Member,
        device: jax.Device | None,  # pyright: ignore[reportInvalidTypeForm]
        base_params: Params,
    ) -> _PrefilledMember:
        indices = member.view.sample_context(self.context, self.options.context_rows)
        y = self.context_targets[indices]
        output_codes = self._make_output_codes(member.view)
        if self.context.is_regression:
            targets = [self._distribution.standardize(y)]
        else:
            targets = [code.codes[np.searchsorted(self._classes, y)] for code in output_codes]
        params = base_params if member.delta is None else self.base.add_delta(member.delta).params
        params = jax.device_put(params, device)
        x, transform = member.view.fit(self.context.take(indices), self.base.backbone.scaling)
        min_shape = self._choose_padded_shape(len(x))
        models = [
            PrefilledModel(self.base.backbone, params, x, target, device, min_shape)
            for target in targets
        ]
        return _PrefilledMember(models, transform, output_codes, member.weight)

    def _choose_padded_shape(self, row_count: int) -> tuple[int, int]:
        """Share the rows of a fit's largest context, and its widest view, where that is cheap."""
        row_count = max(row_count, min(self.shared_row_count, self.options.context_rows))
        widest_count = self.options.get_view(0).count_features(self.context)
        max_flops = runtime.get_device_profile().max_padded_flops
        for feature_count in (widest_count, self.context.x.shape[1]):
            costs = self.base.backbone.estimate_costs(row_count, feature_count)
            if row_count * costs.flops <= max_flops:
                return row_count, feature_count
        return 0, 0

    def __reduce__(self) -> tuple:
        """Exclude the KV caches, which are on the devices, from pickles and copies."""
        return type(self), (self.base, self.context, self.members, self.options)


def check_quantile_levels(levels: Sequence[float]) -> None:
    """Raise `InputError` unless every level is a float strictly between 0 and 1."""
    if not all(isinstance(level, float) and 0 < level < 1 for level in levels):
        raise InputError(
            f"Invalid {format_option('quantiles')}: each must be between 0 and 1, not {levels}."
        )


def predict_pseudo_labels(
    model: Model,
    context: Table,
    x: Features,
    options: PredictionOptions = DEFAULT_OPTIONS,
    shared_row_count: int = 0,
) -> PointPredictions:
    """Label synthetic rows `x` with the first few untuned members."""
    views = options.list_untuned_views()
    members = tuple(map(Member, views[: round(PSEUDO_LABEL_VIEW_FRACTION * len(views))]))
    # A generator may have standardized the targets, so their sign is not informative.
    options = replace(options, allow_negative=True)
    return Predictor(model, context, members, options, shared_row_count).predict_points(x)


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> list[Result]:
    """Use a thread for each device. XLA releases the GIL."""
    # Once the main thread has ended, an executor accepts no work.
    if not threading.main_thread().is_alive():
        return list(map(function, items))
    pool = ThreadPoolExecutor(jax.local_device_count())
    try:
        futures = [pool.submit(function, item) for item in items]
        return [future.result() for future in track_progress(futures, description)]
    finally:
        pool.shutdown(cancel_futures=True)


def _decode(outputs: list[Probabilities], output_codes: list[OutputCode]) -> Probabilities:
    """Map the probabilities of output codes to those of classes. Bins need no decoding."""
    if not output_codes:
        return outputs[0]
    pairs = zip(outputs, output_codes, strict=True)
    total = np.sum([output[:, code.codes] * code.class_mask for output, code in pairs], axis=0)
    return total / total.sum(axis=1, keepdims=True)


def _make_slices(length: int, chunk_size: int) -> list[slice]:
    return [slice(start, start + chunk_size) for start in range(0, length, chunk_size)]
