"""Draws the README's plot from the first table in results.md: python docs/draw_headline.py"""

import re
from pathlib import Path

from matplotlib.ticker import NullLocator, ScalarFormatter

from rnnlab.reporting.curves import PALETTE
from rnnlab.reporting.plots import create_figure

DOCS = Path(__file__).parent
SECONDS = {"s": 1, "min": 60, "h": 3600}
TICKS = {"10 s": 10, "1 min": 60, "10 min": 600, "1 h": 3600, "10 h": 36000}
PUBLISHED = {"Zaremba et al., medium LSTM": 82.7, "AWD-LSTM, 500 epochs": 58.8}
LABEL_SHIFTS = {"default": -4, "ptb_transformer": 5}  # in points; these two nearly coincide
GROUPS = {
    "rnnlab, with a pointer": (PALETTE[0], "o"),
    "rnnlab, without": (PALETTE[2], "D"),
    "pytorch/examples": (PALETTE[1], "s"),
}


def points() -> list[tuple[str, str, float, float]]:
    """Each row's group, label, seconds and test perplexity."""
    section = (DOCS / "results.md").read_text(encoding="utf-8").split("\n## ")[1]
    table = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0]
    found = []
    for row in table.splitlines()[2:]:
        name, pointer, time, _, test = (cell.strip() for cell in row.strip("|").split("|"))
        amount, unit = time.removeprefix("≈ ").split()
        group = "rnnlab, with a pointer" if pointer == "yes" else "rnnlab, without"
        if name.startswith("pytorch/examples"):
            group, name = name.split(", ", 1)
        label = name.strip("`").removeprefix("experiment=")
        found.append((group, label, float(amount) * SECONDS[unit], float(test.split()[0])))
    return found


def draw() -> None:
    with create_figure(
        DOCS / "headline.png", "rnnlab: perplexity against time", (6.4, 3.1)
    ) as figure:
        axes = figure.add_subplot(xscale="log", yscale="log", xlim=(10, 600_000), ylim=(55, 120))
        for name, perplexity in PUBLISHED.items():
            axes.axhline(perplexity, color="grey", lw=0.7, ls="--", zorder=0)
            label = f"{name}: {perplexity}"
            axes.text(550_000, perplexity * 1.01, label, color="grey", size=7, ha="right")
        for group, label, *place in points():
            colour, marker = GROUPS[group]
            axes.scatter(*place, color=colour, marker=marker, s=22)
            offset = 5, LABEL_SHIFTS.get(label, 0)
            axes.annotate(label, place, offset, textcoords="offset points", size=7, va="center")
        for group, (colour, marker) in GROUPS.items():
            axes.scatter([], [], color=colour, marker=marker, s=22, label=group)
        axes.legend(frameon=False, fontsize=7.5, loc="upper right")
        axes.set_xticks(list(TICKS.values()), list(TICKS))
        axes.set_yticks(range(60, 121, 10))
        axes.yaxis.set_major_formatter(ScalarFormatter())
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        axes.set(xlabel="Training time on two CPU cores", ylabel="Penn Treebank test perplexity")
        axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    draw()
