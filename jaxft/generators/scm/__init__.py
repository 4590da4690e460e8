"""The paper's SCM generator: discover graphs, fit mechanisms along them, and sample."""

from jaxft.generators.scm.generator import SCM

__all__ = ["SCM"]
