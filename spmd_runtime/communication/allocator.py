"""Makes glibc keep freed memory for the next step, as PyTorch's CUDA allocator does on a GPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BYTES = 2**31 - 1


def keep_freed_memory() -> None:
    """Otherwise each step returns its gradients and activations to the system, and page-faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _LARGEST_BYTES)
