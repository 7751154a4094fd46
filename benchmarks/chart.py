"""``python -m benchmarks.chart RESULTS.json OUT.png`` draws the ratio of each race that has a target above 1."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def draw(results, out):
    races = sorted((race for race in results if (race["target"] or 0) > 1), key=lambda race: race["ratio"])
    figure = Figure(figsize=(9, 1 + 0.26 * len(races)), layout="constrained")
    ax, rows = figure.subplots(), range(len(races))
    colors = ["#2a78b5" if race["ratio"] >= race["target"] else "#d9822b" for race in races]
    ax.barh(rows, [race["ratio"] - 1 for race in races], left=1, color=colors)
    ax.scatter([race["target"] for race in races], rows, marker="|", color="black", zorder=3, label="target")
    for row, race in enumerate(races):
        ax.text(1.05 * max(race["ratio"], race["target"]), row, f"{race['ratio']:.1f}x", va="center", fontsize=8)
    ax.set_yticks(rows, [race["job"] for race in races], fontsize=8)
    ax.set(xscale="log", xlabel="times as fast as the fastest peer (orange: target missed)")
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ax.margins(x=0.1, y=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower right", frameon=False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
