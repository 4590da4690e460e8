"""Training a language model's weights or an answer head, and selecting the step to keep."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxft.config import Recipe
from jaxft.data.episodes import Dataset, make_endless_dataset
from jaxft.data.splits import Split
from jaxft.data.table import Probabilities
from jaxft.errors import InputError, format_option
from jaxft.finetuning.selection import Selection
from jaxft.gtl.answer_head import HeadTrainer
from jaxft.gtl.inputs import GTLInputs
from jaxft.gtl.labeled_rows import LabeledRows
from jaxft.gtl.language_model import LanguageModel
from jaxft.gtl.losses import make_pack_loss
from jaxft.gtl.packing import Packs
from jaxft.gtl.saved_run import GTLRun, load_run
from jaxft.gtl.scoring import compute_value_states
from jaxft.gtl.serialization import TokenizedTable
from jaxft.gtl.validation import OWN_TABLES, SetPredictions, ValidationSet, Validator
from jaxft.gtl.verdict import make_unvalidated_verdict, make_verdict
from jaxft.models.base import ComputeConfig
from jaxft.signals import defer_sigint
from jaxft.storage import Fingerprint, compute_hash
from jaxft.training.checkpointing import StepMetrics
from jaxft.training.loop import (
    MultiStep,
    StopReason,
    TrainingConfig,
    TrainingResult,
    Validation,
    run_training,
)
from jaxft.training.optimizers import get_eval_params
from jaxft.training.planning import (
    check_parameter_memory,
    choose_compute_dtype,
    make_recipe_step,
    should_remat,
)
from jaxft.training.step import FusedTrainStep, TrainState, TrainStep

# Divided by the embedding dimension, this gives about the paper's 1e-5 for LLaMA-2-7B.
LEARNING_RATE_SCALE = 0.06
VALIDATIONS_PER_RUN = 4
# In steps of training the weights, of which one validation costs about five.
MIN_VALIDATION_INTERVAL = 16

HostParams = dict[str, Any]
ValidationSets = Mapping[str, ValidationSet]


class Trainer(NamedTuple):
    """What differs between the objectives."""

    train_step: TrainStep | MultiStep[TrainState]
    init_state: Callable[[], TrainState]
    dataset: Dataset
    get_params: Callable[[TrainState], HostParams]
    # Predicts the validation rows, from a state and its result of `get_params`.
    predict: Callable[[TrainState, HostParams], SetPredictions]


class TuningResult(NamedTuple):
    """The metrics and the verdict of training, and the selected model."""

    metrics: dict[str, Any]
    verdict: dict[str, Any]
    # None if the untuned model is selected.
    params: HostParams | None
    # The selected model's, for the validation rows of the tables of training, if there are any.
    predictions: Probabilities | None

    def apply_to(self, model: LanguageModel) -> LanguageModel:
        """Return `model` with the selected weights."""
        return replace(model, params=self.params or model.params)


@dataclass(frozen=True, eq=False)
class Training:
    """A planned training run. The slow work starts in `run`, after the fingerprint is checked."""

    inputs: GTLInputs
    model: LanguageModel
    recipe: Recipe
    sets: ValidationSets
    fingerprint: Fingerprint
    make_trainer: Callable[[], Trainer]

    def run(self) -> TuningResult:
        """Train and select. Ctrl-C and the time limit pause the run.

        Raises:
            InputError: If training diverges.
        """
        checkpointer = self.inputs.checkpointer
        binding = checkpointer.bind_fingerprint(self.fingerprint) if checkpointer else nullcontext()
        with binding, jax.enable_x64(False):
            with self.inputs.display.show_phase("Running the untuned model"):
                trainer = self.make_trainer()
                validator = (
                    Validator.from_model(self.sets, self.model, self.recipe) if self.sets else None
                )
            result = self._run_steps(trainer, validator)
            metrics = {
                "conditions": self.fingerprint,
                "ended_by": result.stop_reason.value,
                "history": [record._asdict() for record in result.history],
            }
            if validator:
                return _select_step(metrics, result, validator)
            verdict = make_unvalidated_verdict(metrics)
            params = trainer.get_params(result.state) if verdict["tuned_share"] else None
        return TuningResult(metrics, verdict, params, None)

    def _run_steps(self, trainer: Trainer, validator: Validator | None) -> TrainingResult:
        recipe = self.recipe
        display = self.inputs.display
        checkpointer = self.inputs.checkpointer
        config = TrainingConfig(
            steps=recipe.steps,
            time_limit=recipe.time_limit,
            validate_every=recipe.validate_every,
            # A skipped step changes no parameter, so the next batch may have a finite loss.
            max_skipped_steps=1,
        )
        validate = None
        initial_loss = None
        if validator:
            validate = partial(_validate_state, trainer, validator)
            initial_loss = validator.compute_loss(validator.untuned)
        with defer_sigint(display.log) as interrupt, display.show_training(config) as progress:

            def report_step(record: StepMetrics) -> None:
                # Step 0 has no training loss.
                if record.step:
                    progress.on_step(record)

            result = run_training(
                trainer.train_step,
                trainer.init_state(),
                trainer.dataset,
                config,
                validate=validate,
                initial_validation_loss=initial_loss,
                checkpointer=checkpointer,
                on_start=progress.on_start,
                on_step=report_step,
                should_stop=interrupt.is_set,
            )
        if result.stop_reason == StopReason.DIVERGED:
            if checkpointer:
                checkpointer.delete_all()
            raise InputError(
                f"Training diverged after step {result.history[-1].step}. Lower "
                f"{format_option('learning_rate')}, which is {recipe.learning_rate:g}."
            )
        return result


def _validate_state(trainer: Trainer, validator: Validator, state: TrainState) -> Validation:
    params = trainer.get_params(state)
    return validator.validate(trainer.predict(state, params), params)


def _select_step(
    metrics: dict[str, Any], result: TrainingResult, validator: Validator
) -> TuningResult:
    untuned = validator.untuned[OWN_TABLES]
    if result.best is None:
        verdict = make_verdict(Selection(0.0, "training ended before its first validation"))
        return TuningResult(metrics, verdict, None, untuned)
    tuned = result.best.snapshot["predictions"]
    selection = validator.select(tuned)
    scores = validator.compare(tuned, selection.tuned_share)
    verdict = make_verdict(selection, result.best.step) | scores
    if not selection.tuned_share:
        return TuningResult(metrics, verdict, None, untuned)
    return TuningResult(metrics, verdict, result.best.snapshot["params"], tuned[OWN_TABLES])


def load_finished_run(inputs: GTLInputs, fingerprint: Fingerprint) -> GTLRun | None:
    """Return the run to resume, if it needs no more training."""
    if not (inputs.directory and inputs.directory.has_finished(fingerprint)):
        return None
    inputs.display.log(f"The run in {inputs.directory.path} had finished already.")
    return load_run(inputs.directory.path)


def make_pack_step(
    model: LanguageModel,
    token_count: int,
    recipe: Recipe,
    answer_tokens: tuple[int, ...] | None = None,
) -> FusedTrainStep:
    """Create the train step of `compute_pack_loss`, for packs of `token_count` tokens."""
    config = model.backbone
    check_parameter_memory(config, 1, recipe)
    compute_config = ComputeConfig(
        compute_dtype=choose_compute_dtype(config.embed_dim, recipe.precision),
        scan_layers=should_remat(config, config.estimate_gradient_bytes(token_count), recipe),
    )
    return make_recipe_step(
        make_pack_loss(config, compute_config, answer_tokens), model.params, recipe
    )


def plan_weight_training(
    inputs: GTLInputs,
    model: LanguageModel,
    tables: Sequence[TokenizedTable],
    demonstration_counts: Sequence[int],
    sets: ValidationSets,
) -> Training:
    """Plan to train all the weights of `model` on packs of `tables`."""
    objective = "paper" if inputs.is_unvalidated else inputs.config.objective or "answer"
    answer_tokens = None
    if objective == "answer":
        class_count = max(table.class_count for table in tables)
        answer_tokens = tuple(model.tokenizer.get_answer_tokens(class_count).tolist())
    max_tokens = min(inputs.config.max_tokens, model.backbone.max_tokens)
    packs = Packs.from_tables(
        tables, demonstration_counts, inputs.seed, max_tokens, trim=not inputs.is_unvalidated
    )
    recipe = _make_recipe(inputs, model, bool(sets) or any(t.validation_rows for t in tables))
    if sets:
        recipe = replace(recipe, validate_every=max(recipe.validate_every, MIN_VALIDATION_INTERVAL))

    def predict(state: TrainState, params: HostParams) -> SetPredictions:
        # One copy on the device serves all the tables.
        tuned_model = replace(model, params=jax.device_put(params))
        return {key: rows.predict(tuned_model, is_tuned=True) for key, rows in sets.items()}

    def make_trainer() -> Trainer:
        step = make_pack_step(model, packs.length, recipe, answer_tokens)
        dataset = make_endless_dataset(packs, recipe.episodes_per_step)
        return Trainer(step, step.init_state, dataset, _get_host_params, predict)

    fingerprint = _compute_fingerprint(inputs, model, recipe, objective, tables, sets) | {
        "demonstrations": list(demonstration_counts),
        "max_tokens": packs.length,
    }
    return Training(inputs, model, recipe, sets, fingerprint, make_trainer)


def _get_host_params(state: TrainState) -> HostParams:
    return jax.device_get(get_eval_params(state))


def plan_head_training(
    inputs: GTLInputs,
    model: LanguageModel,
    rows: LabeledRows,
    splits: Sequence[Split],
    sets: ValidationSets,
) -> Training:
    """Plan to train an answer head on `rows`. `sets` has the test rows of `splits`, in order."""
    recipe = _make_recipe(inputs, model, bool(sets))

    def make_trainer() -> Trainer:
        states = compute_value_states(model, rows.task, rows.frame)
        heads = HeadTrainer(states, rows.answers, len(rows.task.answer_order), splits)
        return Trainer(
            heads.run_step,
            heads.init_state,
            make_endless_dataset(np.int64, 1),
            lambda state: vars(heads.get_head(state)),
            lambda state, _: {OWN_TABLES: heads.predict_out_of_fold(state)},
        )

    tables = [rows.tokenize(model.tokenizer)]
    fingerprint = _compute_fingerprint(inputs, model, recipe, "head", tables, sets) | {
        "demonstrations": [len(rows.task.demonstrations)],
        "max_tokens": inputs.config.max_tokens,
    }
    return Training(inputs, model, recipe, sets, fingerprint, make_trainer)


def _make_recipe(inputs: GTLInputs, model: LanguageModel, has_validation_rows: bool) -> Recipe:
    config = inputs.config
    validation_count = VALIDATIONS_PER_RUN if has_validation_rows else 1
    return Recipe(
        learning_rate=config.learning_rate or LEARNING_RATE_SCALE / model.backbone.embed_dim,
        steps=config.steps,
        episodes_per_step=config.packs_per_step,
        patience=0,
        time_limit=config.time_limit,
        validate_every=math.ceil(config.steps / validation_count),
        # The Bayesian selection blends two models. Release 0.1.0 stored it without using it.
        allow_for_noise=inputs.is_unvalidated,
        fallback=config.fallback,
        precision=config.precision,
    )


def _compute_fingerprint(
    inputs: GTLInputs,
    model: LanguageModel,
    recipe: Recipe,
    objective: str,
    tables: Sequence[TokenizedTable],
    sets: ValidationSets,
) -> Fingerprint:
    """Return what the result depends on. A time limit only pauses the run."""
    data: list[np.ndarray | bytes] = []
    for table in tables:
        for row in table.training_rows:
            data += [table.instruction, *row]
    for rows in sets.values():
        for part, task in zip(rows.parts, rows.untuned_tasks, strict=True):
            data += ["".join(task.format_prompts(part.frame)).encode(), part.answers]
    options = asdict(recipe)
    del options["time_limit"]
    if not inputs.is_unvalidated:
        options["objective"] = objective
    return options | {
        "data": compute_hash(*data),
        "detect_leakage": inputs.data_config.detect_leakage,
        "model": model.compute_hash(),
        "seed": inputs.seed,
    }
