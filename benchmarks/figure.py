"""Plot the README's figure from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {
    "Densities: times the best gradient-free peer": (["Densities"], "Ratio to best gradient-free"),
    "Polytopes: times hopsy": (["Polytopes", "Sparse, axis-aligned polytopes"], "Ratio"),
}


def read_ratios(text, titles, column):
    """Map row names to their values in `column`, over the tables of `text` named in `titles`."""
    ratios = {}
    for title in titles:
        section = re.search(rf"^### {title}\n(.*?)^#", text, re.DOTALL | re.MULTILINE)[1]
        header, _, *rows = (
            row.split(" | ") for row in re.findall(r"^\| ?(.*?) ?\|$", section, re.M)
        )
        ratios |= {row[0]: row[header.index(column)] for row in rows if row[0] != "Geometric mean"}
    return {name: float(ratio) for name, ratio in ratios.items()}


def main():
    text = (DOCS / "benchmarks.md").read_text()
    figure = Figure((11, 3.6), layout="constrained")
    for axes, (title, source) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        names, values = zip(
            *sorted(read_ratios(text, *source).items(), key=lambda a: a[1]), strict=True
        )
        bars = axes.barh(names, [value - 1 for value in values], left=1, color="#2b6cb0")
        axes.bar_label(bars, [f"{value:.3g}x" for value in values], padding=3)
        axes.set(xscale="log", xlim=(1, 2.2 * values[-1]), xlabel="ratio of ESS per second")
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "figures" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
