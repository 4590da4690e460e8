import math

import pytest

from jaxft.cgroups import read_memory_limit


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 800}, 800),
        ("0::/job/step/task", {"job/memory.max": 800, "job/step/task/memory.max": "max"}, 800),
        ("0::/job/step", {"job/memory.max": 800, "job/step/memory.max": 300}, 300),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": 800}, math.inf),
        ("5:cpu:/a\n4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 800}, 800),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 800}, 800),
    ],
    ids=["v2-container", "v2-slurm", "v2-nested", "v2-unlimited", "v1-slurm", "v1-container"],
)
def test_read_memory_limit_finds_the_smallest_limit_above_the_process(
    membership, files, expected, tmp_path
):
    paths = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (paths | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert read_memory_limit(tmp_path) == expected


def test_read_memory_limit_is_infinite_without_cgroups(tmp_path):
    assert read_memory_limit(tmp_path) == math.inf
