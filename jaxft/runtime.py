"""Hardware-dependent settings: JAX's configuration, chunk sizes, meshes and memory budgets."""

import contextlib
import gc
import math
import os
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import joblib
import platformdirs
import psutil

from jaxft.cgroups import read_memory_limit

# No recipe has more episodes in a step.
MAX_CPU_DEVICES = 4
COMPILATION_CACHE_BYTES = 2**30
# Below this embed_dim, converting to bfloat16 costs a CPU more than the products save.
MIN_CPU_BFLOAT16_EMBED_DIM = 128
AMPERE_COMPUTE_CAPABILITY = 8.0
GPU_MEMORY_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# JAX's default, with which the inference functions of small models would not be cached.
JAX_MIN_COMPILE_SECONDS = 1
# By default, XLA builds and times many Triton kernels for each product, and in true float32 one of
# them can take minutes to build. These leave products to cuBLAS. Other devices ignore them.
GPU_COMPILER_OPTIONS: dict[str, int | str] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}


class DeviceProfile(NamedTuple):
    """Limits on the size of one kernel's work, and compiler settings, for a kind of device."""

    # Attention scores in one batch of heads.
    max_score_count: int
    # A head with more scores is split into chunks of queries.
    max_scores_per_head: int
    # On a CPU, XLA holds memory for every loop iteration until the call ends, so chunks are few.
    min_query_chunk_size: int
    # Tokens times embed_dim, in one chunk of an MLP.
    max_mlp_activation_size: int
    # Activations between two blocks, in one batch of queries.
    max_query_activation_size: int
    # A short request is padded to one batch, so batches have at most this many rows.
    max_query_rows: int
    # A pass over a context that takes fewer FLOPs is quicker to pad than to compile anew.
    max_padded_flops: float
    # An episode that would store more for its gradient rematerializes its blocks.
    max_stored_bytes: float
    # Each device repeats the optimizer update, so larger parameters train on one device.
    max_replicated_bytes: float
    # Whether a device vectorizes over its episodes, or loops over them.
    batch_episodes: bool
    attention_implementation: Literal["cudnn", "xla"] | None
    compiler_options: dict[str, int | str]


# A CPU is fastest on work that stays in its cache.
CPU = DeviceProfile(
    max_score_count=2**17,
    max_scores_per_head=2**19,
    min_query_chunk_size=256,
    max_mlp_activation_size=2**17,
    max_query_activation_size=75_000,
    max_query_rows=128,
    max_padded_flops=2e10,
    max_stored_bytes=5e9,
    max_replicated_bytes=2e8,
    batch_episodes=False,
    attention_implementation=None,
    compiler_options={
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # XLA aborts the process when one device waits 40 s for another, as a long step can.
        "xla_cpu_collective_call_warn_stuck_seconds": 86_400,
        "xla_cpu_collective_call_terminate_timeout_seconds": 86_400,
    },
)
# An accelerator is fastest on few, large kernels.
ACCELERATOR = DeviceProfile(
    max_score_count=2**27,
    max_scores_per_head=2**27,
    min_query_chunk_size=256,
    max_mlp_activation_size=2**25,
    max_query_activation_size=2**21,
    max_query_rows=4096,
    max_padded_flops=2e12,
    max_stored_bytes=math.inf,
    max_replicated_bytes=math.inf,
    batch_episodes=True,
    attention_implementation="cudnn",
    compiler_options=GPU_COMPILER_OPTIONS,
)


def get_device_profile() -> DeviceProfile:
    """Return the profile of JAX's default backend."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def configure_runtime() -> None:
    """Configure JAX for speed, without overriding the user's settings.

    This enables a compilation cache on disk and, if JAX has not started, makes each CPU core a
    device. The commands and the estimators call it; importing jaxft and loading models do not.
    """
    _configure_cpu_devices()
    _disable_preallocation()
    clear_caches_near_mmap_limit()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = platformdirs.user_cache_path("jaxft") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)
    if jax.config.values["jax_persistent_cache_min_compile_time_secs"] == JAX_MIN_COMPILE_SECONDS:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _configure_cpu_devices() -> None:
    """Make each core a device: one episode per core is faster than threaded products.

    Does nothing once JAX has started.
    """
    is_configured = jax.config.values["jax_num_cpu_devices"] != -1
    if not is_configured and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(joblib.cpu_count(), MAX_CPU_DEVICES))


def _disable_preallocation() -> None:
    """By default JAX takes 75% of a GPU's memory at once, so a second process finds none.

    Does nothing once JAX has started.
    """
    if not any(name in os.environ for name in GPU_MEMORY_FRACTION_VARIABLES):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def clear_caches_near_mmap_limit() -> None:
    """Clear JAX's caches once half of Linux's `vm.max_map_count` is in use.

    Each compiled table shape adds thousands of memory maps, and at the limit XLA fails.
    """
    limit = _read_system_file("/proc/sys/vm/max_map_count")
    if limit and _read_system_file("/proc/self/maps").count("\n") > int(limit) // 2:
        jax.clear_caches()
        gc.collect()


def has_fast_bfloat16(embed_dim: int) -> bool:
    """Check that bfloat16 products are faster than float32 for a network of size `embed_dim`."""
    if jax.default_backend() == "cpu":
        return embed_dim >= MIN_CPU_BFLOAT16_EMBED_DIM and "avx512_bf16" in _read_system_file(
            "/proc/cpuinfo"
        )
    # A number such as "8.6" on an NVIDIA GPU, and a name on others.
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability[:1].isdigit() and float(capability) >= AMPERE_COMPUTE_CAPABILITY


def _read_system_file(path: str) -> str:
    return Path(path).read_text(errors="replace").strip() if Path(path).exists() else ""


def find_largest_divisor(number: int, at_most: int) -> int:
    """Return the largest divisor of `number` that is `at_most` or less, and at least 1."""
    candidates = range(max(1, min(number, at_most)), 0, -1)
    return next(divisor for divisor in candidates if number % divisor == 0)


def compute_chunk_size(total: int, at_most: int) -> int:
    """Return the size of the fewest equal chunks, none above `at_most`, that cover `total`."""
    return math.ceil(total / math.ceil(total / max(1, at_most)))


def make_batch_mesh(batch_size: int, param_bytes: int) -> jax.sharding.Mesh:
    """Create a 1-D mesh of the largest number of local devices that divides `batch_size`."""
    devices = jax.local_devices()
    if param_bytes > get_device_profile().max_replicated_bytes:
        devices = devices[:1]
    device_count = find_largest_divisor(batch_size, len(devices))
    return jax.sharding.Mesh(devices[:device_count], ("episodes",))


def get_inference_devices() -> list[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    """Each device compiles a function anew, whereas threads share one CPU device at no cost."""
    devices = jax.local_devices()
    return devices[:1] if jax.default_backend() == "cpu" else devices


def get_memory_per_episode(batch_size: int, param_bytes: int) -> int:
    """Return the bytes that each episode of a step may use. Half of the memory is reserved."""
    mesh = make_batch_mesh(batch_size, param_bytes)
    concurrent_count = batch_size // mesh.size if get_device_profile().batch_episodes else 1
    return _get_memory_per_device(mesh.size) // (2 * concurrent_count)


def get_memory_per_training_device(batch_size: int, param_bytes: int) -> int:
    """Return the bytes of memory of each device in `make_batch_mesh`."""
    return _get_memory_per_device(make_batch_mesh(batch_size, param_bytes).size)


def get_kv_cache_budget() -> int:
    """Return the bytes of KV cache that an ensemble may keep between calls."""
    return _get_memory_per_device(1) // 8


def _get_memory_per_device(device_count: int) -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    # psutil sees the whole machine, even from inside a container.
    return int(min(psutil.virtual_memory().total, read_memory_limit())) // device_count


def describe_device() -> str:
    """Name the device, with installation advice if JAX is not using an NVIDIA GPU."""
    if jax.default_backend() != "cpu":
        return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"
    description = f"CPU, {joblib.cpu_count()} cores"
    if shutil.which("nvidia-smi"):
        description += (
            ". This machine has an NVIDIA driver that JAX is not using; for GPU support, "
            'run: pip install "jax[cuda13]" (or "jax[cuda12]" with a driver before 580)'
        )
    return description
