"""Record ids, and the seeded draws made from them.

An id is 64 bits derived from where a record came from. Every random choice is a hash of an id, so
it needs no shared generator and no worker can influence it. These functions decide published
bytes: they never change.
"""

import numpy as np
import numpy.typing as npt
import xxhash

Ids = npt.NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# As arrays, since numpy converts a scalar anew for each operation, which a loader's small draws would notice.
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def scramble(values: Ids) -> Ids:
    """SplitMix64's finalizer, in place: a bijection in which every bit affects every other."""
    values ^= values >> _SHIFTS[0]
    values *= _FACTORS[0]
    values ^= values >> _SHIFTS[1]
    values *= _FACTORS[1]
    values ^= values >> _SHIFTS[2]
    return values


def of_text(text: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")))


def of_file(input: int | str, name: str) -> np.uint64:
    """The parent of the ids of a file's rows. `input` is the input's name, or else its number."""
    return of_text(f"{input}/{name}")


def child(parents: Ids | np.uint64, ordinals: npt.ArrayLike) -> Ids:
    """The id of a file's row, of one result of a `flat_map`, or of one repeat in a mix."""
    steps = (np.array(ordinals, dtype=np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN
    return scramble(scramble(steps) ^ parents)


def draw(ids: Ids, label: str, seed: int = 0) -> Ids:
    """A uniform 64-bit number for each id. Draws under different labels or seeds are independent."""
    key = of_text(f"{label}/{seed}")
    return scramble(scramble(ids ^ key) + key)
