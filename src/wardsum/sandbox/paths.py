"""The files that confined code may read."""

import os
import sys
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

_MULTIARCH = sysconfig.get_config_var("MULTIARCH") or "none"
_SYSTEM = (
    f"/lib/{_MULTIARCH}",
    f"/usr/lib/{_MULTIARCH}",
    "/lib64",
    "/usr/lib64",
    "/etc/ld.so.cache",
    "/usr/share/zoneinfo",
    "/dev/urandom",
    # torch chooses its kernels from these two.
    "/proc/cpuinfo",
    "/sys/devices/system/cpu",
)


def site_packages() -> list[str]:
    """The installed packages on `sys.path`, leaving out a checkout or working folder on it."""
    return [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]


def readable_roots() -> list[Path]:
    # Not sys.prefix: that can be /usr, a home or a project folder.
    standard_library = Path(sysconfig.get_path("stdlib"))
    shared_libraries = Path(sys.base_prefix, "lib")
    roots = [standard_library, shared_libraries, PACKAGE, *map(Path, [*site_packages(), *_SYSTEM])]
    return sorted({root.resolve() for root in roots if root.exists()})


def readable(path: str | os.PathLike[str]) -> bool:
    """Whether confined code could read `path`, which need not exist yet."""
    resolved = Path(path).resolve()
    return any(resolved.is_relative_to(root) for root in readable_roots())
