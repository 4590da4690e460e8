"""The test process's JAX settings, and the tiny models that tests share."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from jaxft import load_model, runtime
from jaxft.checkpoints import hub, loading
from jaxft.checkpoints.saved_model import save_model
from jaxft.config import TuningDefaults
from jaxft.finetuning.ensemble import Predictor
from jaxft.generators.registry import GENERATORS
from tests.linear_network import predict_linear

# Tiny networks take far longer to compile than to run, and these flags compile faster.
# `make test-full` sets the variable empty, to test XLA's default optimizations.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_opt_preset=FAST_COMPILE --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true",
)
# Each pytest worker is pinned to its own cores, so that their thread pools do not contend.
HAS_AFFINITY = hasattr(os, "sched_setaffinity")
ALL_CORES = sorted(os.sched_getaffinity(0)) if HAS_AFFINITY else []
if HAS_AFFINITY and (worker_name := os.environ.get("PYTEST_XDIST_WORKER")):
    worker_index = int(worker_name.removeprefix("gw"))
    worker_count = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, ALL_CORES[worker_index::worker_count] or ALL_CORES)
# Train steps are sharded as they are for users, also in the subprocesses that tests start.
jax.config.update("jax_num_cpu_devices", int(os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")))
# pytest's workers, subprocesses and later test runs share this cache, instead of the user's.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".compiled_cache")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
runtime.configure_runtime()
# Tracing allocates many small objects, and each collection scans those of every library.
gc.set_threshold(50_000)


def write_tiny_checkpoint(path, **options):
    # Imported here, as it imports PyTorch.
    from convert.random_checkpoint import write_random_checkpoint

    return write_random_checkpoint(path, embed_dim=32, num_heads=2, num_layers=2, **options)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny.ckpt")


@pytest.fixture(scope="session")
def tiny_regressor(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "regressor.ckpt"
    return write_tiny_checkpoint(path, num_bins=40)


@pytest.fixture
def all_cores():
    """Lift the worker's CPU affinity, which the test's subprocesses would inherit."""
    if not HAS_AFFINITY:
        yield
        return
    worker_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES)
    yield
    os.sched_setaffinity(0, worker_cores)


@pytest.fixture
def default_xla_flags(all_cores, monkeypatch):
    """Give the test's subprocesses the default settings of JAX and XLA."""
    for name in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES"):
        monkeypatch.delenv(name)


@pytest.fixture
def small_generators(monkeypatch):
    """Resolve the generators' names to ensembles of a few models."""
    for name in ("mixed", "scm"):
        monkeypatch.setitem(GENERATORS, name, f"tests.small_generators.{name}")


@pytest.fixture(scope="session")
def tiny_models(tiny_checkpoint, tiny_regressor, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny-models")
    for model in map(load_model, (tiny_checkpoint, tiny_regressor)):
        save_model(replace(model, defaults=TuningDefaults(steps=5)), directory / model.task)
    return directory


@pytest.fixture
def stub_models(tiny_models, small_generators, monkeypatch):
    """Resolve every model name to a tiny random network, whose default is five steps."""
    monkeypatch.setattr(hub, "HUB_MODELS", {})
    monkeypatch.setattr(loading, "DEFAULT_OVERRIDES", {})
    monkeypatch.setattr(loading, "EMBEDDED", dict.fromkeys(loading.MODEL_NAMES, tiny_models))


@pytest.fixture
def linear_network(monkeypatch):
    """Predict by least squares in NumPy, so that a new table shape compiles nothing."""
    monkeypatch.setattr(Predictor, "predict_probabilities", predict_linear)
