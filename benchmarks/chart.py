"""Pairs of bars: our time beside the peer's, each pair on its own scale."""

from html import escape

LABELS, BARS, ROW = 440, 250, 52


def chart(rows):
    shapes = []
    for number, row in enumerate(rows):
        top = 14 + number * ROW
        mine, theirs = row["ours"]["seconds"], row["theirs"]["seconds"]
        shapes.append(f'<text x="12" y="{top + 22}">{escape(row["job"])}</text>')
        for offset, seconds, colour, name in [
            (0, mine, "#1f6feb", "Shardwright"),
            (19, theirs, "#afb8c1", row["against"]),
        ]:
            length = BARS * seconds / max(mine, theirs)
            shapes += [
                f'<rect x="{LABELS}" y="{top + offset}" width="{length:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.0f}" y="{top + offset + 13}">{seconds:.1f} s, {escape(name)}</text>',
            ]
    size = f'width="{LABELS + BARS + 220}" height="{len(rows) * ROW + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
