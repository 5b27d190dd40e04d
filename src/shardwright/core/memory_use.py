"""How much memory this process takes."""

import mmap


def own_memory() -> int | None:
    """Resident bytes that no file backs, where the system tells."""
    try:
        with open("/proc/self/statm", "rb") as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except OSError:
        return None
    return (resident - shared) * mmap.PAGESIZE


class Growth:
    """By how much the process has grown since this was made."""

    def __init__(self) -> None:
        self._start = own_memory()

    def exceeds(self, limit: int, estimate: int) -> bool:
        """`estimate` counts where the system does not tell."""
        now = own_memory()
        return (estimate if now is None or self._start is None else now - self._start) > limit
