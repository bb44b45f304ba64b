"""Draws the figures that kernels.py or survey.py saved: a bar for each mean, a dot for each shape.

python plot_kernels.py survey.json survey.svg
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"shapefuse": "#0b62d6", "inductor": "#e8710a", "eager": "#80868b"}


def main() -> None:
    shares: dict[str, dict[str, list[float]]] = {}
    for row in json.loads(Path(sys.argv[1]).read_text())["rows"]:
        cells = shares.setdefault(row["contender"], {}).setdefault(row["workload"], [])
        cells.append(100 * row["of_floor"])
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(10, 3.8), layout="tight")
    width = 0.8 / len(shares)
    for number, (contender, workloads) in enumerate(shares.items()):
        places = [i + (number + 0.5) * width - 0.4 for i in range(len(workloads))]
        means = [statistics.geometric_mean(cells) for cells in workloads.values()]
        colour = COLOURS.get(contender.partition("-")[0])
        axes.bar(places, means, width, label=contender, color=colour)
        dots = [(x, y) for x, ys in zip(places, workloads.values(), strict=True) for y in ys]
        axes.plot(*zip(*dots, strict=True), ".", color="black", ms=2.5)
        axes.set_xticks(range(len(workloads)), list(workloads), rotation=30, ha="right")
    axes.set(ylabel="percent of the memory floor", ylim=(0, 120), xmargin=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=len(shares), frameon=False, loc="upper center")
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
