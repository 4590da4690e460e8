"""The options of a fine-tune, its recipes and its limits. Flags and arguments derive from these."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

import tyro
from annotated_types import Interval

from jaxft.errors import InputError, format_option

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MAX_ROWS = 200_000
MAX_FEATURES = 500
MAX_CLASSES = 100

# The uncompressed size of an xlsx or Parquet file.
MAX_FILE_BYTES = 500 * 10**6
MAX_FILE_COLUMNS = 2000
MAX_FILE_ROWS = 5 * 10**6
# Above `MAX_ROWS`, as a file can also have held-out and unlabeled rows.
MAX_TRAINING_FILE_ROWS = 2 * MAX_ROWS


RecipeName = Literal["default", "paper"]
Task = Literal["classification", "regression"]
DecimalSeparator = Literal[",", "."] | None
Precision = Literal["auto", "float32", "bfloat16"]
NonNegativeInt = Annotated[int, Interval(ge=0)]
PositiveInt = Annotated[int, Interval(gt=0)]
NonNegativeFloat = Annotated[float, Interval(ge=0, lt=math.inf)]
PositiveFloat = Annotated[float, Interval(gt=0, lt=math.inf)]
MAX_FOLDS = 32
QUANTILES = (0.05, 0.5, 0.95)
# Marks an option that takes an object in Python and a string on the command line.
AS_TEXT = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="STR",
    instance_from_str=lambda arguments: arguments[0],
    is_instance=lambda _: True,
    str_from_instance=lambda value: [str(value)],
)
# Format version 1 does not store these options. These values reproduce its behaviour.
VERSION_1_OPTIONS = {
    "detect_leakage": False,
    "robust_scaling": False,
    "allow_negative": True,
    "detach_context": False,
    "derived_columns": False,
    "context_rows": 10_000,
}
VERSION_1_RECIPE = {
    "calibrate_learning_rate": False,
    "planned_steps": None,
    "use_training_evidence": False,
}
# While validation improves, a run takes up to this many times its planned steps.
MAX_EXTENSION_FACTOR = 5
# A large table plans one episode for this many of its rows.
ROWS_PER_EPISODE = 200


@dataclass(kw_only=True)
class ReadOptions:
    """Options for reading a table file."""

    encoding: str | None = None
    """The encoding of a text file, such as cp932. Default: UTF-8, UTF-16 or cp1252, as detected."""
    skip_lines: tuple[int, ...] = ()
    """The line numbers to skip, such as a title or a row of units."""
    sheet: str | None = None
    """The sheet of a workbook that has several."""


@dataclass(eq=False, repr=False)
class FinetuneConfig:
    """The arguments of the estimators, which are also the flags of the commands."""

    model: Annotated[str | Path, AS_TEXT] = "tabpfn-v2"
    """tabpfn-v2[-original], tabicl-v1, -v1.1 or -v2, tabdpt-1.1 or -1.3, small, mini, or a path."""
    generator: Annotated[Any, AS_TEXT] = "auto"
    """raw, augment, mixed, scm, teacher, a blend such as raw:1+scm:3, or module.Class. auto is
    raw+teacher, or raw on a large table."""
    recipe: RecipeName = "default"
    """The training settings: jaxft's, or those of Bühler et al. (2025)."""
    steps: NonNegativeInt | None = None
    """The maximum step count; 0 gives the untuned model. Default: while validation improves."""
    learning_rate: PositiveFloat | None = None
    """Default: the checkpoint's, corrected if it is far off for this table, or the recipe's."""
    patience: NonNegativeInt | None = None
    """Stop this many steps after the best validation; 0 disables it. Default: the checkpoint's."""
    folds: Annotated[int, Interval(ge=1, le=MAX_FOLDS)] = 1
    """Tune this many members, each with its own view and validation fold, and average them."""
    time_limit: PositiveFloat | None = None
    """Seconds for the generator and training, after which the best weights so far are used."""
    fallback: bool = True
    """Use the tuned weights only as far as the validation rows support them."""
    precision: Precision = "auto"
    """The compute dtype of training; auto is bfloat16 on hardware where that is faster."""
    ignore: tuple[str, ...] = ()
    """Columns to exclude."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories, even if their values are numeric."""
    groups: str | None = None
    """A column, such as a patient's id, whose rows stay on one side of every split."""
    time_column: str | None = None
    """A column of dates or numbers. Every split then holds out the latest rows."""
    decimal: DecimalSeparator = None
    """The decimal separator of numbers like 1.234,5 or 1,234.5, whose thousands may be grouped."""
    date_format: Annotated[tuple[str, ...] | str, tyro.conf.arg(constructor=tuple[str, ...])] = ()
    """One or more formats of dates that are not like 2024-02-01, such as %d/%m/%Y."""
    missing: tuple[str, ...] = ()
    """Additional strings that denote a missing value."""
    workers: NonNegativeInt = 0
    """Processes that prepare episodes; 0 uses a thread."""
    random_state: Annotated[NonNegativeInt | None, tyro.conf.arg(name="seed")] = 0
    """Seeds the splits, the generator and the episodes."""
    callback: Annotated[Any, AS_TEXT] = None
    """A function, or its name as module.function, that receives the metrics every few steps."""
    verbose: bool = True
    """Show the device and the progress on standard error."""
    include: tuple[str, ...] = ()
    """Columns to use as ordinary features, even if they look like identifiers or leaks."""
    detect_leakage: bool = True
    """Detect copied rows, repeated identifiers, drift in time, row counters and target copies."""
    robust_scaling: bool = True
    """Clip extreme values that would flatten the rest of their column."""
    allow_negative: bool = False
    """Allow negative predictions even if no training target is negative."""
    weight_decay: NonNegativeFloat | None = None
    """AdamW's weight decay. Default: 0.01."""
    batch_size: PositiveInt | None = None
    """Episodes in a step. Default: the checkpoint's or recipe's."""
    detach_context: bool | None = None
    """Omit the gradient through the context, which halves a step's time. Default: in
    classification with the default recipe."""
    derived_columns: bool = True
    """Give the untuned predictor's views ridge scores, ranked categories and components."""
    context_rows: Annotated[int, Interval(ge=MAX_CLASSES)] | None = None
    """The most rows that one view reads; a larger table gives each its own sample. Default: the
    model's limit."""

    @property
    def is_version_1(self) -> bool:
        """Whether the options are those that resume work of format version 1."""
        return all(getattr(self, name) == value for name, value in VERSION_1_OPTIONS.items())

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `FinetuneConfig` by name, without those of a subclass."""
        return {field.name: getattr(self, field.name) for field in fields(FinetuneConfig)}

    def with_options(self, **changes: Any) -> FinetuneConfig:
        """Return a plain config with `changes`, also when called on an estimator."""
        return FinetuneConfig(**self.to_dict() | changes)

    def validate(self) -> FinetuneConfig:
        """Return a plain config whose values have their declared types, or raise `InputError`."""
        return FinetuneConfig(**validate_fields(FinetuneConfig, self))

    def adopt_stored(self, fingerprint: Mapping[str, Any] | None) -> FinetuneConfig:
        """Return this config with the `VERSION_1_OPTIONS` that a stored `fingerprint` implies."""
        adopted = {
            name: value
            for name, value in VERSION_1_OPTIONS.items()
            if fingerprint is not None
            and fingerprint.get(name, value) == value
            and getattr(self, name) == getattr(FinetuneConfig, name)
        }
        return self.with_options(**adopted)

    def draw_seed(self) -> int:
        """Return `random_state` or, if that is None, a new seed at each call."""
        return secrets.randbits(32) if self.random_state is None else self.random_state


def validate_fields(config_type: type, config: object) -> dict[str, Any]:
    """Convert the attributes of `config` to the types that the dataclass `config_type` declares."""
    # Imported here, so that --help starts quickly.
    from pydantic import ValidationError

    values = {}
    for name, adapter in _make_type_adapters(config_type).items():
        value = getattr(config, name)
        try:
            values[name] = adapter.validate_python(_convert_numpy(value))
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"Invalid {format_option(name)}: {reason}, not {value!r}.") from None
    return values


@cache
def _make_type_adapters(config_type: type) -> dict[str, TypeAdapter]:
    from pydantic import ConfigDict, TypeAdapter

    # A column without a name is named by its position.
    options = ConfigDict(coerce_numbers_to_str=True)
    types = get_type_hints(config_type, include_extras=True)
    return {
        field.name: TypeAdapter(types[field.name], config=options) for field in fields(config_type)
    }


def _convert_numpy(value: object) -> object:
    """Convert NumPy's scalars and arrays, as scikit-learn's searches pass, to built-in types."""
    if isinstance(value, list | tuple):
        return list(map(_convert_numpy, value))
    # Duck typing covers pandas objects too, and keeps NumPy out of the imports of --help.
    to_list = getattr(value, "tolist", None)
    return value if to_list is None else to_list()


@dataclass(frozen=True, kw_only=True)
class TuningDefaults:
    """A checkpoint's hyperparameters. The defaults suit TabPFN v2 and apply to unknown files."""

    learning_rate: float = 1e-5
    steps: int = 300
    episodes_per_step: int = 4
    # The run stops this many steps after its best validation.
    patience: int = 50


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The resolved training settings. Runs store and compare the fields by name."""

    learning_rate: float
    # None: until the time limit.
    steps: int | None
    episodes_per_step: int
    # 0: no early stopping.
    patience: int
    time_limit: float | None = None
    weight_decay: float = 0.01
    max_gradient_norm: float = 1.0
    validate_every: int = 10
    # Progress is reported, and the time limit checked, between calls of the compiled step.
    steps_per_call: int = 5
    # None: as many as the training set has.
    max_episode_rows: int | None = 512
    # False: generators get imputed rows, and their samples are used as drawn.
    lifelike_episodes: bool = True
    # True: Bayesian selection. False: any decrease in validation loss selects the tuned model.
    allow_for_noise: bool = True
    fallback: bool = True
    precision: Precision = "auto"
    # True: the gradient does not flow through the context's keys and values.
    detach_context: bool = False
    # Whether to correct a `learning_rate` whose first step is far too small or too large.
    calibrate_learning_rate: bool = False
    # From this step on, training continues only while each validation is the best so far.
    planned_steps: int | None = None
    # Whether the teacher's cross-validation counts towards the selection.
    use_training_evidence: bool = False


# Bühler et al. (2025), sections 3 and 4 and appendix A.
PAPER = Recipe(
    learning_rate=1e-7,
    steps=None,
    episodes_per_step=4,
    patience=0,
    time_limit=4 * 3600,
    validate_every=1,
    steps_per_call=1,
    max_episode_rows=None,
    lifelike_episodes=False,
    allow_for_noise=False,
    # The updates of this learning rate are below the resolution of bfloat16.
    precision="float32",
)


def resolve_recipe(
    config: FinetuneConfig,
    defaults: TuningDefaults,
    stored: Mapping[str, Any] | None = None,
    task: Task = "classification",
    row_count: int = 0,
) -> Recipe:
    """Return the named recipe with the overrides in `config`.

    Args:
        config: The user's options, which take precedence.
        defaults: The checkpoint's hyperparameters, which the default recipe uses.
        stored: The fingerprint of a run to resume. Its values replace the defaults, which may have
            changed since the run started.
        task: A regressor gains more in a given time from the exact gradient.
        row_count: The number of training rows, with which the default steps grow.
    """
    recipe = PAPER if config.recipe == "paper" else Recipe(**vars(defaults))
    if config.recipe == "default" and not config.is_version_1:
        planned_steps = max(
            defaults.steps, row_count // (ROWS_PER_EPISODE * recipe.episodes_per_step)
        )
        recipe = replace(
            recipe,
            detach_context=task == "classification",
            calibrate_learning_rate=config.learning_rate is None,
            steps=MAX_EXTENSION_FACTOR * planned_steps,
            planned_steps=planned_steps,
            use_training_evidence=True,
        )
    # The fingerprint has no recipe name, but the two recipes differ in `allow_for_noise`.
    if stored is not None and stored.get("allow_for_noise") == recipe.allow_for_noise:
        stored = VERSION_1_RECIPE | dict(stored)
        recipe = replace(recipe, **{name: stored[name] for name in vars(recipe) if name in stored})
    if config.steps is not None:
        recipe = replace(recipe, planned_steps=None)
    if config.precision != "auto":
        recipe = replace(recipe, precision=config.precision)
    overrides = {
        "learning_rate": config.learning_rate,
        "weight_decay": config.weight_decay,
        "episodes_per_step": config.batch_size,
        "steps": config.steps,
        "patience": config.patience,
        "time_limit": config.time_limit,
        "fallback": config.fallback,
        "detach_context": config.detach_context,
    }
    return replace(
        recipe, **{name: value for name, value in overrides.items() if value is not None}
    )
