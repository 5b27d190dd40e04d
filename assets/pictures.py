"""Bar charts, as Markdown that holds an SVG image. They show numbers only, never a user's text.

Dagster hides Markdown of 1,000 characters or more behind a link, so the SVG is as short as it can be.
"""

import base64
import math
from collections.abc import Sequence

from shardwright.core.progress import in_bytes

_WIDTH, _HEIGHT = 480, 96
_MOST_BARS, _MOST_LABELS = 32, 4


def record_lengths(unit: str, edges: Sequence[int], counts: Sequence[int]) -> str:
    title = f"Records by length in {unit}; the tallest bar is {max(counts):,}"
    return _chart(title, counts, [f"{edge:,}+" for edge in edges[:-1]])


def chunk_sizes(sizes: Sequence[int]) -> str:
    """Many chunks share a bar, which shows their mean."""
    step = math.ceil(len(sizes) / _MOST_BARS) or 1
    starts = range(0, len(sizes), step)
    means = [sum(group) / len(group) for group in (sizes[start : start + step] for start in starts)]
    title = f"Chunk sizes in order, from {in_bytes(min(sizes, default=0))} to {in_bytes(max(sizes, default=0))}"
    return _chart(title, means, [f"{start:,}" for start in starts])


def _chart(title: str, values: Sequence[float], labels: Sequence[str]) -> str:
    step, tallest = _WIDTH // max(len(values), 1), max(values, default=0) or 1
    # Each bar is a thick line. Rounding up lets a rare length show.
    bars = "".join(
        f"M{place * step + step // 2} {_HEIGHT}V{_HEIGHT - math.ceil(value / tallest * _HEIGHT)}"
        for place, value in enumerate(values)
    )
    labelled = range(0, len(values), math.ceil(len(values) / _MOST_LABELS) or 1)
    texts = "".join(f'<text x="{place * step}" y="112">{labels[place]}</text>' for place in labelled)
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="116" style="font:12px Arial;fill:gray">'
        f'<path stroke="#65e" stroke-width="{step - 2}" d="{bars}"/>{texts}</svg>'
    )
    return f"{title}\n\n![chart](data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()})"
