"""Detection of CPU features, which determine the library used for matrix products."""

from functools import cache
from pathlib import Path

import torch


@cache
def is_mkl_slow() -> bool:
    """Return whether the CPU is an AMD processor with AVX-512, and oneDNN is available.

    There MKL, torch's BLAS, has half the speed of oneDNN and OpenBLAS. On AMD processors without
    AVX-512, MKL is about 20% faster.
    """
    return {"AuthenticAMD", "avx512f"} <= read_cpu_flags() and torch.backends.mkldnn.is_available()


@cache
def read_cpu_flags() -> frozenset[str]:
    """Return the tokens of /proc/cpuinfo, or an empty set on systems without that file."""
    cpuinfo_path = Path("/proc/cpuinfo")
    return frozenset(cpuinfo_path.read_text().split() if cpuinfo_path.exists() else ())
