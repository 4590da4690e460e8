"""Generative Tabular Learning (Zhang et al., 2023): tables through a language model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxft.gtl.classifier import GTLClassifier

__all__ = ["GTLClassifier"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that --help does not wait for JAX.
    if name not in __all__:
        raise AttributeError(f"module 'jaxft.gtl' has no attribute {name!r}")
    from jaxft.gtl.classifier import GTLClassifier

    return GTLClassifier
