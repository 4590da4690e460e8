"""The fine-tuning pipeline: fit the generator, train, and select the ensemble."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jaxtyping import PyTree

from jaxft import runtime
from jaxft.checkpoints import format_v1
from jaxft.checkpoints.orbax_io import read_orbax_directory
from jaxft.data.episodes import Dataset, Episodes, EpisodeShape, Sampler, zip_datasets
from jaxft.errors import InputError, format_option
from jaxft.finetuning.ensemble import Member, Predictor, predict_pseudo_labels
from jaxft.finetuning.evaluation import blend_predictions, compare_predictions
from jaxft.finetuning.inputs import FinetuneInputs
from jaxft.finetuning.learning_rate import calibrate_learning_rate
from jaxft.finetuning.results import FinetuneResult, TuningReport
from jaxft.finetuning.selection import (
    Selection,
    compute_prior_score,
    compute_selection_score,
    get_min_score_gain,
    predict_out_of_fold,
    score_first_member,
    select_ensemble_weight,
)
from jaxft.generators.base import FitRequest, TableSampler, get_counts, get_evidence
from jaxft.generators.diagnostics import compute_fidelity_diagnostics
from jaxft.generators.serialization import SerializationError, deserialize_value, serialize_value
from jaxft.metrics import Predictions, log_loss
from jaxft.signals import defer_sigint
from jaxft.storage import DELETE_ADVICE, report_corruption
from jaxft.training.checkpointing import Checkpoint, Checkpointer
from jaxft.training.loop import StopReason, TrainingConfig, TrainingResult, Validation, run_training
from jaxft.training.optimizers import get_eval_delta, get_learning_rate, set_learning_rate
from jaxft.training.packing import unpack_tree
from jaxft.training.planning import (
    MIN_EPISODE_ROWS,
    adjust_validation_interval,
    check_parameter_memory,
    choose_compute_config,
    choose_episode_shape,
    make_episode_step,
)
from jaxft.training.progress import DeadlineExceededError, ProgressDisplay
from jaxft.training.step import FusedTrainStep, TrainState

MIN_VALIDATION_ROWS = 5
# Training takes at least one step, so that each resumption makes progress.
MIN_TIME_LIMIT = 1e-9
# The subdirectory of the checkpoint directory in which the samplers are stored.
SAMPLERS_ENTRY = "banks"

MemberStates = tuple[TrainState, ...]


def run_finetuning(
    inputs: FinetuneInputs, checkpointer: Checkpointer | None = None
) -> FinetuneResult:
    """Fine-tune `inputs.model`, and select the ensemble weight of the tuned members.

    A fold's generator sees only its training rows; the final context has all the rows. The first
    Ctrl-C ends the run with the best model so far, and sets the result's `is_interrupted`.

    Args:
        inputs: The checked and encoded inputs, from `prepare_inputs`.
        checkpointer: Saves the run's progress, and resumes from its latest checkpoint.

    Returns:
        The selected predictor, with the scores and history of the run.
    """
    display = ProgressDisplay(verbose=inputs.config.verbose, callback=inputs.config.callback)
    display.log(f"Model: {inputs.config.model}. Device: {runtime.describe_device()}.")
    for message in inputs.messages:
        display.log(message)
    binding = nullcontext()
    if checkpointer:
        binding = checkpointer.bind_fingerprint(inputs.fingerprint, is_extensible=True)
    with binding, jax.enable_x64(False):
        if reason := _find_skip_reason(inputs):
            display.log(f"Not tuning: {reason}.")
            return _make_untuned_result(inputs, reason)
        return _train_and_select(inputs, display, checkpointer)


def _train_and_select(
    inputs: FinetuneInputs, display: ProgressDisplay, checkpointer: Checkpointer | None
) -> FinetuneResult:
    deadline = time.monotonic() + (inputs.recipe.time_limit or math.inf)
    backbone = inputs.model.backbone
    folds = inputs.folds
    check_parameter_memory(backbone, len(folds.splits), inputs.recipe)
    feature_count = folds.table.x.shape[1]
    shape = choose_episode_shape(
        backbone, folds.min_training_row_count, feature_count, inputs.recipe
    )
    compute_config = choose_compute_config(backbone, shape, inputs.recipe)
    recipe = adjust_validation_interval(
        inputs.recipe, backbone, shape, folds, inputs.options.context_rows
    )
    member_step = make_episode_step(inputs.model, compute_config, recipe)
    make_dataset = partial(_make_dataset, inputs, shape)
    example = make_dataset(TableSampler((inputs.get_generator_rows(0),)), 0)[0]
    member_step.compile_in_background(example)
    start_time = time.monotonic()
    try:
        samplers = _load_samplers(checkpointer) or _fit_samplers(
            inputs, shape, display, checkpointer, deadline
        )
        generator_seconds = time.monotonic() - start_time
        datasets = [make_dataset(sampler, index) for index, sampler in enumerate(samplers)]
        untuned_members = Predictor.from_base_model(
            inputs.model, folds.table, inputs.options
        ).members
        with display.show_phase("Validating the untuned model"):
            untuned = predict_out_of_fold(inputs, [untuned_members] * len(folds.splits))
        rate = recipe.learning_rate
        # A checkpoint has its own rate.
        if recipe.calibrate_learning_rate and not (checkpointer and checkpointer.has_steps()):
            with display.show_phase("Compiling and checking the learning rate", announce=True):
                rate = calibrate_learning_rate(inputs, member_step, datasets[0][0])
    except DeadlineExceededError:
        result = _make_untuned_result(inputs, "fitting the generator took the whole time limit")
        return replace(result, stop_reason=StopReason.TIME_LIMIT)
    except KeyboardInterrupt:
        result = _make_untuned_result(inputs, "the run was interrupted before training")
        return replace(result, stop_reason=StopReason.INTERRUPTED, is_interrupted=True)
    untuned_seconds = time.monotonic() - start_time - generator_seconds

    prior_score = compute_prior_score(get_evidence(samplers), recipe)
    config = TrainingConfig(
        steps=recipe.steps,
        time_limit=recipe.time_limit and max(deadline - time.monotonic(), MIN_TIME_LIMIT),
        validate_every=recipe.validate_every,
        patience=recipe.patience,
        planned_steps=recipe.planned_steps,
        min_delta=get_min_score_gain(recipe),
        is_score_a_gain=recipe.fallback,
        record_every_step=False,
        worker_count=inputs.config.workers,
    )
    with defer_sigint(display.log) as interrupt:
        with display.show_training(config) as progress:
            training = run_training(
                _MembersStep(member_step, member_step.max_steps),
                tuple(set_learning_rate(member_step.init_state(), rate) for _ in samplers),
                zip_datasets(datasets),
                config,
                validate=partial(_validate_members, inputs, untuned, prior_score),
                initial_validation_loss=log_loss(untuned, folds.validation.y),
                checkpointer=checkpointer,
                on_start=progress.on_start,
                on_step=progress.on_step,
                should_stop=interrupt.is_set,
            )
        if training.stop_reason == StopReason.DIVERGED and not (training.best or recipe.fallback):
            if checkpointer:
                checkpointer.delete_all()
            raise InputError(
                "Training diverged before its first validation. Use a lower "
                f"{format_option('learning_rate')} than {recipe.learning_rate:g}."
            )
        if checkpointer and training.stop_reason == StopReason.STEPS:
            # More steps can extend the run from here.
            checkpointer.save(Checkpoint(training.state, training.history, training.best))
        members, tuned, selection = _select_members(inputs, training, untuned, prior_score)
        seconds = {"generator": generator_seconds} | training.seconds
        seconds["validation"] += untuned_seconds
        report = TuningReport(
            recipe=replace(recipe, learning_rate=get_learning_rate(training.state[0])),
            compute_config=compute_config,
            episode_shape=shape,
            history=training.history,
            best_step=training.best.step if training.best else None,
            validation_scores=compare_predictions(
                untuned,
                tuned,
                selection.tuned_share,
                folds.validation,
                inputs.schema.target,
                floor=inputs.options.get_floor(inputs.folds.table),
                used_for_selection=True,
            ),
            validation_predictions=blend_predictions(untuned, tuned, selection.tuned_share),
            first_member_scores=(
                score_first_member(inputs, members, tuned)
                if tuned is not None and selection.tuned_share
                else None
            ),
            generator_counts=_sum_counts(samplers),
            generator_diagnostics=compute_fidelity_diagnostics(
                inputs.generator,
                samplers[0],
                inputs.get_generator_rows(0),
                shape.row_count,
                inputs.seed,
            ),
            seconds=seconds,
        )
    predictor = Predictor.from_members(
        inputs.model, folds.table, members, selection.tuned_share, inputs.options
    )
    return FinetuneResult(
        inputs, predictor, selection, report, training.stop_reason, interrupt.is_set()
    )


def _make_dataset(
    inputs: FinetuneInputs, shape: EpisodeShape, sampler: Sampler, fold_index: int
) -> Dataset:
    return Episodes(
        sampler,
        shape,
        inputs.seed + fold_index,
        inputs.options.get_plain_view(fold_index),
        inputs.model.borders,
        inputs.model.backbone.scaling,
    ).to_dataset(inputs.recipe.episodes_per_step)


@dataclass
class _MembersStep:
    """Advances every member by the same steps, so that all the folds select one step jointly.

    A step selected for each fold would overfit that fold's validation rows.
    """

    member_step: FusedTrainStep
    max_steps: int

    def run_steps(
        self, state: MemberStates, batches: Sequence[PyTree]
    ) -> tuple[MemberStates, list[float]]:
        results = map(self.member_step.run_steps, state, zip(*batches, strict=True), strict=True)
        states, losses = zip(*results, strict=True)
        return states, np.mean(losses, axis=0).tolist()


def _validate_members(
    inputs: FinetuneInputs, untuned: Predictions, prior_score: float, states: MemberStates
) -> Validation:
    deltas = unpack_tree({str(index): get_eval_delta(state) for index, state in enumerate(states)})
    tuned = predict_out_of_fold(inputs, [(member,) for member in _make_members(inputs, deltas)])
    if not np.isfinite(tuned).all():
        return Validation(np.nan)
    table = inputs.folds.validation
    score = compute_selection_score(untuned, tuned, table, inputs.recipe, prior_score)
    return Validation(log_loss(tuned, table.y), score, {"predictions": tuned, "deltas": deltas})


def _make_members(inputs: FinetuneInputs, deltas: dict[str, PyTree]) -> list[Member]:
    indices = range(len(deltas))
    return [
        Member(inputs.options.get_plain_view(index), 1.0, deltas[str(index)]) for index in indices
    ]


def _select_members(
    inputs: FinetuneInputs, training: TrainingResult, untuned: Predictions, prior_score: float
) -> tuple[list[Member], Predictions | None, Selection]:
    """Return the best step's members, their validation predictions, and their weight."""
    if training.best is None:
        return [], None, Selection(0.0, "training ended before its first validation")
    tuned = training.best.snapshot["predictions"]
    selection = select_ensemble_weight(
        untuned, tuned, inputs.folds.validation, inputs.recipe, prior_score
    )
    return _make_members(inputs, training.best.snapshot["deltas"]), tuned, selection


def _load_samplers(checkpointer: Checkpointer | None) -> Sequence[Sampler] | None:
    if checkpointer is None or not (path := checkpointer.directory / SAMPLERS_ENTRY).exists():
        return None
    with report_corruption(path, DELETE_ADVICE):
        arrays, metadata = read_orbax_directory(path)
        value = metadata["value"]
        is_version_1 = "format_version" not in metadata
        return deserialize_value(
            format_v1.migrate_samplers(value) if is_version_1 else value, arrays
        )


def _fit_samplers(
    inputs: FinetuneInputs,
    shape: EpisodeShape,
    display: ProgressDisplay,
    checkpointer: Checkpointer | None,
    deadline: float,
) -> Sequence[Sampler]:
    if checkpointer and checkpointer.has_steps():
        # Stopping here would return the untuned model in place of a trained one.
        deadline = math.inf
    request = FitRequest(
        rows=shape.row_count,
        lifelike=inputs.recipe.lifelike_episodes,
        backbone=partial(
            predict_pseudo_labels,
            inputs.model,
            options=inputs.options,
            shared_row_count=len(inputs.folds.table),
        ),
    )
    samplers = []
    fold_count = len(inputs.folds.splits)
    for index in range(fold_count):
        name = "Fitting the generator" + f" of fold {index + 1}/{fold_count}" * (fold_count > 1)
        table = inputs.get_generator_rows(index)
        table = table if request.lifelike else table.impute_missing()
        with display.show_phase(name, announce=True, deadline=deadline):
            samplers.append(inputs.generator.fit(table, replace(request, seed=inputs.seed + index)))
    if checkpointer:
        # A sampler of the user's own class is fitted again instead, from the same seed.
        with suppress(SerializationError):
            arrays = {}
            value = serialize_value(samplers, arrays)
            checkpointer.save_entry(SAMPLERS_ENTRY, arrays, {"value": value})
    return samplers


def _sum_counts(samplers: Sequence[Sampler]) -> dict[str, int]:
    counts = Counter[str]()
    for sampler in samplers:
        # Unlike addition, `update` retains the counts that are 0.
        counts.update(get_counts(sampler))
    return dict(counts)


def _make_untuned_result(inputs: FinetuneInputs, reason: str) -> FinetuneResult:
    predictor = Predictor.from_base_model(inputs.model, inputs.folds.table, inputs.options)
    return FinetuneResult(inputs, predictor, Selection(0, reason))


def _find_skip_reason(inputs: FinetuneInputs) -> str | None:
    if inputs.recipe.steps == 0:
        return "steps is 0"
    folds = inputs.folds
    training_count = folds.min_training_row_count
    validation_count = len(folds.validation)
    if training_count < MIN_EPISODE_ROWS or validation_count < MIN_VALIDATION_ROWS:
        return (
            f"it requires {MIN_EPISODE_ROWS} training and {MIN_VALIDATION_ROWS} validation rows, "
            f"and {folds.table.describe_rows()} give {training_count} and {validation_count} with "
            "every class in training"
        )
    for split in folds.splits:
        table = folds.table.take(split.train_indices)
        keys = [values for values in (table.groups, table.times) if values is not None]
        if any(len(np.unique(values)) < 2 for values in keys):
            return f"no episode can be split from {table.describe_rows()}"
    return None
