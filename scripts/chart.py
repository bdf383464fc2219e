"""Draws docs/speed.svg from the yardstick's tables in docs/performance.md. `make docs` runs it."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
TICKS = (0.5, 1, 2, 4, 8, 16)


def ratios_under(heading: str) -> dict[str, list[float]]:
    """Of the first table there: for each row, the ratios in its last two columns."""
    lines = (DOCS / "performance.md").read_text().partition(f"### {heading}\n")[2].splitlines()
    rest = dropwhile(lambda line: not line.startswith("|"), lines)
    table = list(takewhile(lambda line: line.startswith("|"), rest))
    rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table[2:])
    return {cells[0]: [float(cell) for cell in cells[-2:]] for cells in rows}


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferrule", "font.size": 9})
    headings = ("NVIDIA H100", "2 CPU cores")
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    for heading, axes in zip(headings, figure.subplots(1, len(headings), sharey=True), strict=True):
        rows = ratios_under(heading)
        for skew, colour in enumerate(("#1f5fa8", "#9cc0e6")):
            places = [number + 0.4 * skew - 0.2 for number in range(len(rows))]
            lengths = [min(ratios[skew], TICKS[-1]) - 1 for ratios in rows.values()]
            axes.barh(places, lengths, 0.4, 1, color=colour, label=f"--skew {skew}")
        axes.set(title=heading, xscale="log", xlim=(0.35, TICKS[-1]), ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_xticks(TICKS, [f"{tick}" for tick in TICKS])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="upper right")
    figure.supxlabel("ferrule's speed, as a multiple of the fastest peer's")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
