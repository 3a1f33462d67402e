"""The results of compare_ops.py as a Markdown table and as a chart."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

Row = dict[str, Any]
OURS, PEER = "Bitlane", "ggml"

# In pixels.
LABELS, PANEL, BAR_ROOM, HEAD, LINE, MARGIN = 80, 220, 165, 62, 18, 12


def table_head(row: Row) -> str:
    peers = row["columns"][1:]
    titles = ["Case", "Kernel", f"{OURS} us", "GB/s", "Of bandwidth", *(f"{peer} us" for peer in peers)]
    rules = ["---"] * 2 + ["---:"] * (len(titles) - 2)
    return f"{row['device']} reads {row['bandwidth'] / 1e9:.1f} GB/s\n\n{_cells(titles)}\n{_cells(rules)}\n"


def table_row(row: Row) -> str:
    us, rate = row["us"], row["bytes"] / row["us"][OURS] * 1e6
    peers = (
        f"{_time(us[peer])} ({row['ratio'][peer]['median']:.2f}x)" if peer in us else "" for peer in row["columns"][1:]
    )
    ours = _time(us[OURS]), f"{rate / 1e9:,.0f}", f"{rate / row['bandwidth']:.0%}"
    return _cells([row["case"], ", ".join(row["kernels"]), *ours, *peers])


def _time(us: float) -> str:
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:,.0f}"


def _cells(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def chart(rows: Sequence[Row]) -> str:
    """A bar for each type and a panel for each batch size, at the first shape."""
    rows = [row for row in rows if "type" in row and PEER in row["us"]]
    if not rows:
        raise SystemExit("a chart needs mul_mat results beside ggml's")
    m, k = rows[0]["m"], rows[0]["k"]
    speedups = {(row["type"], row["n"]): row["ratio"][PEER]["median"] for row in rows if (row["m"], row["k"]) == (m, k)}
    types, batches = (list(dict.fromkeys(keys)) for keys in zip(*speedups, strict=True))
    width, bottom = LABELS + PANEL * len(batches), HEAD + LINE * len(types)
    scale = BAR_ROOM / max(1, *speedups.values())

    def elements() -> Iterator[str]:
        yield '<rect width="100%" height="100%" fill="white"/>'
        yield f'<text x="{MARGIN}" y="20" font-weight="bold">mul_mat, {m} x {k}: speed over ggml (dashed)</text>'
        yield f'<text x="{MARGIN}" y="36">{escape(rows[0]["device"])}</text>'
        for line, kind in enumerate(types):
            yield f'<text x="{LABELS - 6}" y="{HEAD + LINE * line + 11}" text-anchor="end">{kind}</text>'
        for panel, n in enumerate(batches):
            left = LABELS + PANEL * panel
            yield f'<text x="{left}" y="{HEAD - 7}" font-weight="bold">{n} token{"s" * (n > 1)}</text>'
            for line, kind in enumerate(types):
                if speedup := speedups.get((kind, n)):
                    top, length = HEAD + LINE * line, round(speedup * scale)
                    yield f'<rect x="{left}" y="{top}" width="{length}" height="{LINE - 4}" fill="#3b7dd8"/>'
                    yield f'<text x="{left + max(length, round(scale)) + 4}" y="{top + 11}">{speedup:.1f}x</text>'
            yield f'<path d="M{left + round(scale)} {HEAD - 2}V{bottom}" stroke="black" stroke-dasharray="3"/>'

    size = f'width="{max(width, 2 * PANEL)}" height="{bottom + MARGIN}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *elements(), "</svg>\n"])
