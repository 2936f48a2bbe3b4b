"""Draw the results of `benchmarks.versus` as multiples of llama.cpp Vulkan's speed.

python -m benchmarks.chart benchmarks/data/h100-versus.json docs/h100.svg
"""

import argparse
import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from benchmarks.versus import ComparisonRow

LEFT_MARGIN, TOP_MARGIN, ROW_HEIGHT = 330, 56, 26
BASELINE_WIDTH = 120  # pixels for llama.cpp Vulkan's speed
FASTER_COLOR, SLOWER_COLOR = "#2a6fb0", "#c2572b"


def render_chart(device_name: str, rows: Sequence[ComparisonRow]) -> str:
    width, bottom = (
        LEFT_MARGIN + round(BASELINE_WIDTH * max(row.speedup for row in rows)) + 70,
        TOP_MARGIN + ROW_HEIGHT * len(rows),
    )
    baseline_x = LEFT_MARGIN + BASELINE_WIDTH
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">gpuplan over llama.cpp Vulkan, on {escape(device_name)}</text>',
        '<text x="12" y="41" fill="#555">Longer is faster. A black mark is the goal.</text>',
    ]
    for index, row in enumerate(rows):
        y, bar_width = TOP_MARGIN + ROW_HEIGHT * index, BASELINE_WIDTH * row.speedup
        color = FASTER_COLOR if row.speedup > 1 else SLOWER_COLOR
        elements += [
            f'<text x="{LEFT_MARGIN - 8}" y="{y + 14}" text-anchor="end">{escape(f"{row.test}, {row.model}")}</text>',
            f'<rect x="{LEFT_MARGIN}" y="{y}" width="{bar_width:.0f}" height="18" fill="{color}"/>',
            f'<text x="{width - 12}" y="{y + 14}" text-anchor="end">{row.speedup:.2f}x</text>',
        ]
        if row.goal:
            goal_x = LEFT_MARGIN + BASELINE_WIDTH * row.goal - 1
            elements.append(f'<rect x="{goal_x:.0f}" y="{y - 2}" width="2" height="22" fill="black"/>')
    elements += [
        f'<path d="M{baseline_x} {TOP_MARGIN - 4}V{bottom}" stroke="#999" stroke-dasharray="3 3"/>',
        f'<text x="{baseline_x}" y="{bottom + 16}" text-anchor="middle" fill="#555">llama.cpp Vulkan</text>',
        "</svg>",
    ]
    return "\n".join(elements) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_bytes())
    arguments.output.write_text(
        render_chart(results["device"], [ComparisonRow(**row) for row in results["rows"]]), encoding="utf-8"
    )


if __name__ == "__main__":
    main()
