"""Generators with small ensembles, for tests of the code that uses generators."""

from functools import partial

from jaxft.generators.mixed import Mixed
from jaxft.generators.scm import SCM

mixed = partial(Mixed, mixtures=2, classifiers=4)
scm = partial(SCM, discovery_runs=2, graphs=2, qualities=("GOOD",))
