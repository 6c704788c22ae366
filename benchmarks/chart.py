"""Draws docs/benchmarks.svg from the latest result of four races."""

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from .race import RECORD

TARGET = Path(__file__).parents[1] / "docs" / "benchmarks.svg"
PANELS = {
    "Load, GPT-2, warm": "Load from local disk, warm",
    "Save, GPT-2": "Save to local disk, with fsync",
    "GPT-2 on MinIO: load": "Load from S3 (MinIO, TLS, 30 ms away)",
    "GPT-2 on MinIO: save": "Save to S3 (MinIO, TLS, 30 ms away)",
}
WIDTH, HEIGHT, LABEL, BAR, ROW = 450, 160, 215, 160, 22


def panel(heading: str, best: dict[str, float], x: int, y: int) -> Iterator[str]:
    tools = {n: s for n, s in best.items() if not n.startswith(("bare", "tensorkeep,"))}
    yield f'<text x="{x}" y="{y}" font-weight="bold" font-size="14">{heading}</text>'
    for row, (name, seconds) in enumerate(sorted(tools.items(), key=lambda tool: tool[1]), 1):
        line, length = y + row * ROW, round(BAR * seconds / max(tools.values()))
        fill = "#1a7f64" if name == "tensorkeep" else "#aab2bb"
        yield f'<text x="{x + LABEL - 8}" y="{line}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{x + LABEL}" y="{line - 12}" width="{length}" height="15" fill="{fill}"/>'
        yield f'<text x="{x + LABEL + length + 6}" y="{line}">{seconds * 1e3:,.0f} ms</text>'


def main() -> None:
    races = dict(map(json.loads, RECORD.read_text().splitlines())) if RECORD.exists() else {}
    if not races.keys() >= PANELS.keys():
        sys.exit('There are no results to draw: run make bench ONLY="local network" first')
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * WIDTH + 20} {2 * HEIGHT + 25}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="11" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (title, heading) in enumerate(PANELS.items()):
        lines += panel(heading, races[title], 20 + number % 2 * WIDTH, 28 + number // 2 * HEIGHT)
    note = "GPT-2, 548 MB. Shorter is better. tensorkeep runs with its checksums on."
    lines += [f'<text x="20" y="{2 * HEIGHT + 12}" fill="#59636e">{note}</text>', "</svg>\n"]
    TARGET.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
