"""Settings of the allocators, for the processes that are ours alone."""

import ctypes
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"


def keep_freed_memory() -> None:
    """glibc gives each batch's buffers back to the kernel, and faulting them in again takes a tenth of a build.

    These are the highest thresholds that it would reach by itself. Arrow is made to use the same heap, since its
    own allocator gives memory back too.
    """
    if _ARROW_POOL not in os.environ:
        os.environ[_ARROW_POOL] = "system"
        if arrow := sys.modules.get("pyarrow"):  # it has read the variable already
            arrow.set_memory_pool(arrow.system_memory_pool())
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
