"""Bar charts, as Markdown that holds an SVG image. They show numbers only, never a user's text."""

import base64
import math
from collections.abc import Sequence

from shardwright.core.progress import in_bytes

_WIDTH, _HEIGHT, _MARGIN = 640, 240, 36
_MOST_BARS, _MOST_LABELS = 128, 10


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
    width = (_WIDTH - 2 * _MARGIN) / max(len(values), 1)
    scale = (_HEIGHT - 2 * _MARGIN) / (max(values, default=0) or 1)
    floor = _HEIGHT - _MARGIN
    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_WIDTH / 2, 22, title)]
    for place, (value, label) in enumerate(zip(values, labels, strict=True)):
        left = _MARGIN + place * width
        height = max(value * scale, bool(value))  # a rare length still shows
        shapes.append(
            f'<rect x="{left + width * 0.05:.1f}" y="{floor - height:.1f}" '
            f'width="{width * 0.9:.1f}" height="{height:.1f}" fill="#4f43dd"/>'
        )
        if place % math.ceil(len(values) / _MOST_LABELS) == 0:
            shapes.append(_text(left + width / 2, floor + 18, label))
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="12" text-anchor="middle">{"".join(shapes)}</svg>'
    )
    return f"![{title}](data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()})"


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{text}</text>'
