import pytest

from shardwright.formats.shared import cells


def columns_of(size):
    """Slices, so that neither starts where its buffer does. One cell is empty."""
    heads = cells.of_values([b"skipped", b"a", b"", b"ccc"])[1:]
    return heads, cells.of_values([bytes([number]) * size for number in range(5)])[2:]


@pytest.mark.parametrize("size", [3, 100_000, 5_000_000])
def test_rows_come_end_to_end_whatever_their_size(size):
    expected = b"a" + b"\2" * size + b"\3" * size + b"ccc" + b"\4" * size
    assert b"".join(cells.row_bytes(columns_of(size))) == expected


def test_large_cells_reach_the_file_without_a_copy():
    columns = columns_of(100_000)
    start = columns[1].buffers()[2].address
    places = [piece.address - start for piece in cells.row_bytes(columns) if piece.size == 100_000]
    assert places == [200_000, 300_000, 400_000]
