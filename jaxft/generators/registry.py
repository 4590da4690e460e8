"""Resolving a generator from its name."""

import pkgutil

from sklearn.base import BaseEstimator

from jaxft.errors import InputError, format_items
from jaxft.generators.base import Generator
from jaxft.generators.blend import Blend

# Import paths, so that a run imports only its own generator.
GENERATORS = {
    "raw": "jaxft.generators.raw.Raw",
    "augment": "jaxft.generators.augment.Augment",
    "mixed": "jaxft.generators.mixed.Mixed",
    "scm": "jaxft.generators.scm.SCM",
    "teacher": "jaxft.generators.teacher.Teacher",
}


def get_generator(generator: str | Generator) -> Generator:
    """Resolve a name, a blend such as "raw:1+scm:3", a class's import path, or an object."""
    if not isinstance(generator, str):
        return _validate_generator(generator)
    terms = [term.strip().partition(":") for term in generator.split("+")]
    try:
        weights = [float(weight) if colon else 1.0 for _, colon, weight in terms]
    except ValueError:
        raise InputError(f"The weights in {generator!r} must be numbers: raw:1+scm:3.") from None
    generators = [_create_generator(name) for name, _, _ in terms]
    # Validates the weight of a single generator too.
    blend = Blend(generators, weights)
    return blend if len(generators) > 1 else generators[0]


def _create_generator(name: str) -> Generator:
    if name in GENERATORS:
        return pkgutil.resolve_name(GENERATORS[name])()
    if "." not in name:
        raise InputError(f"The generator {name!r} is not one of {format_items(GENERATORS)}.")
    try:
        resolved = pkgutil.resolve_name(name)
        generator = resolved() if isinstance(resolved, type) else resolved
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"The generator {name!r} cannot be created: {error}") from error
    return _validate_generator(generator)


def _validate_generator(generator: object) -> Generator:
    if isinstance(generator, type | BaseEstimator) or not isinstance(generator, Generator):
        raise InputError(
            f"A generator is an object with fit(table, request); {generator!r} is not."
        )
    return generator
