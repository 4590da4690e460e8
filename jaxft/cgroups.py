"""The memory limit that Linux's control groups set, as containers and Slurm do."""

import math
from pathlib import Path

# By the controller in /proc/self/cgroup, which is empty in version 2: its mount and limit file.
HIERARCHIES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def read_memory_limit(root: Path = Path("/")) -> float:
    """Return the smallest limit in bytes of this process's cgroups and their ancestors, or inf."""
    limits = []
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in HIERARCHIES.keys() & controllers.split(","):
            mount, name = HIERARCHIES[controller]
            # Slurm limits the job, above the task's group. A container mounts its group as the top.
            path = Path(group.lstrip("/"))
            limits += [_read_text(root / mount / level / name) for level in (path, *path.parents)]
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
