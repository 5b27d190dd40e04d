"""A stretch of a local file as an Arrow buffer, without a copy."""

import pyarrow as pa


def mapped(path: str, offset: int, size: int) -> pa.Buffer:
    """Fewer bytes if the file ends before."""
    with pa.memory_map(path) as file:
        file.seek(min(offset, file.size()))
        return file.read_buffer(min(size, file.size() - file.tell()))
