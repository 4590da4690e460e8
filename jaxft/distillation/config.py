"""The options of a distillation. Flags and arguments derive from these."""

from dataclasses import dataclass
from typing import Annotated

import tyro
from annotated_types import Interval

from jaxft.config import NonNegativeInt, validate_fields


@dataclass(kw_only=True)
class DistillConfig:
    row_count: Annotated[int, Interval(ge=100, le=10**6)] | None = None
    """The synthetic rows that the run labels. Default: twice its own, from 8,192 to 50,000."""
    random_state: Annotated[NonNegativeInt, tyro.conf.arg(name="seed")] = 0
    """Seeds those rows and the student's training."""

    def validate(self) -> DistillConfig:
        """Return a plain config whose values have their declared types, or raise `InputError`."""
        return DistillConfig(**validate_fields(DistillConfig, self))
