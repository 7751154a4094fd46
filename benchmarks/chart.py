"""``python -m benchmarks.chart RESULTS.json OUT.png`` draws the main races: those in which we aim to be ahead."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

TICKS = [0.5, 1, 2, 5, 10, 20, 50]


def draw(results, out):
    races = sorted((race for race in results if (race["target"] or 0) > 1), key=lambda race: race["ratio"])
    figure = Figure(figsize=(9, 1 + 0.26 * len(races)), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh([race["job"] for race in races], [race["ratio"] - 1 for race in races], left=1, color="#2a78b5")
    ax.bar_label(bars, [f"{race['ratio']:.1f}x" for race in races], padding=3, fontsize=8)
    ax.tick_params(axis="y", labelsize=8)
    ax.set(xscale="log", xlabel="times as fast as the fastest peer")
    ax.set_xticks(TICKS, map(str, TICKS))
    ax.margins(x=0.1, y=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
