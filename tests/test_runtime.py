import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxft import runtime


@pytest.fixture
def system_files(monkeypatch):
    """The contents of the files under /proc and /sys, by path."""
    contents = {}
    monkeypatch.setattr(runtime, "_read_system_file", lambda path: contents.get(path, ""))
    return contents


@pytest.mark.parametrize(("flags", "expected"), [("avx2 fma", False), ("avx2 avx512_bf16", True)])
def test_cpu_bfloat16_needs_instructions_and_wide_network(
    flags, expected, system_files, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    system_files["/proc/cpuinfo"] = flags
    assert runtime.has_fast_bfloat16(192) == expected
    assert not runtime.has_fast_bfloat16(64)


def test_kv_cache_budget_respects_cgroup_limit(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=dict)])
    monkeypatch.setattr(runtime, "read_memory_limit", lambda: 800)
    assert runtime.get_kv_cache_budget() == 100
    monkeypatch.setattr(runtime, "read_memory_limit", lambda: float("inf"))
    assert runtime.get_kv_cache_budget() > 10**7


@pytest.mark.parametrize(("map_count", "expected_call_count"), [(20, 0), (80, 1)])
def test_configure_runtime_clears_caches_near_mmap_limit(
    map_count, expected_call_count, system_files, monkeypatch
):
    system_files["/proc/sys/vm/max_map_count"] = "100"
    system_files["/proc/self/maps"] = "mapping\n" * map_count
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(True))
    runtime.configure_runtime()
    assert len(calls) == expected_call_count


def test_make_batch_mesh_does_not_replicate_large_parameters(monkeypatch):
    monkeypatch.setattr(runtime, "get_device_profile", lambda: runtime.CPU)
    assert runtime.make_batch_mesh(12, param_bytes=3 * 10**7).size == jax.local_device_count()
    assert runtime.make_batch_mesh(12, param_bytes=3 * 10**8).size == 1


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies only on Linux")
@pytest.mark.slow
def test_compilation_cache_serves_second_process_with_similar_table(tiny_checkpoint, tmp_path):
    script = (
        "import sys, numpy as np, jaxft; x = np.random.rand(int(sys.argv[2]), 3);"
        "jaxft.FinetunedClassifier(sys.argv[1], 'raw', steps=1).fit(x, x[:, 0] > 0.5)"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]

    def has_cache_hit(row_count):
        command = [sys.executable, "-c", script, tiny_checkpoint, str(row_count)]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return "cache hit for 'jit_run_steps'" in run.stderr

    assert not has_cache_hit(120)
    assert has_cache_hit(135)
    assert any((tmp_path / "jaxft").iterdir())
