"""The options of a classifier's decision rule. Flags and arguments derive from these."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval

from jaxft.config import AS_TEXT, PositiveFloat, validate_fields
from jaxft.errors import InputError, format_option

Probability = Annotated[float, Interval(gt=0, lt=1)]


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionConfig:
    """How probabilities become a predicted class. By default, the most probable one is."""

    positive_class: Annotated[Any, AS_TEXT] = None
    """The class to detect, to which a threshold and its scores refer. Default: the rarest."""
    threshold: Probability | Literal["balanced"] | None = None
    """Predict that class from this probability. balanced maximizes the balanced accuracy."""
    min_recall: Probability | None = None
    """Choose the highest threshold that is expected to find this fraction of that class."""
    false_negative_cost: PositiveFloat | None = None
    """Choose the threshold with the lowest total cost, if a missed row costs this much."""
    false_positive_cost: PositiveFloat | None = None
    """The cost of a false alarm. If only one cost is given, the other is 1."""

    def validate_decision(self) -> DecisionConfig:
        """Return a plain config whose values have their declared types, or raise `InputError`."""
        config = DecisionConfig(**validate_fields(DecisionConfig, self))
        names = ["threshold", "min_recall"]
        names.append("false_negative_cost" if config.false_negative_cost else "false_positive_cost")
        given = [format_option(name) for name in names if getattr(config, name) is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each set the threshold. Give only one.")
        return config


def is_default_decision(config: DecisionConfig) -> bool:
    """Return whether the plain `config` sets no option."""
    return all(value is None for value in vars(config).values())


def is_threshold_chosen(config: DecisionConfig) -> bool:
    """Return whether `config` states an aim, for which validation rows choose the threshold."""
    aims = config.min_recall, config.false_negative_cost, config.false_positive_cost
    return config.threshold == "balanced" or any(aims)
