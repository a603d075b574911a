"""Plots for the docs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

Points = Sequence[tuple[float, float]]


def rate_over_time(
    path: Path, title: str, lines: Mapping[str, Points], set_bps: float, marks: Sequence[float] = ()
) -> None:
    """`lines` are seconds against bits a second; `marks` are when volumes were complete."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.plot([at for at, _ in points], [bps / 1e9 for _, bps in points], label=label)
    axes.axhline(set_bps / 1e9, color="grey", linestyle="--", linewidth=0.8, label="set rate")
    if marks:
        axes.vlines(marks, 0, set_bps / 1e10, color="black", label="a volume is complete")
    axes.set(title=title, xlabel="seconds from the first connect", ylabel="Gbps")
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.25 * set_bps / 1e9)
    axes.legend(loc="center right")
    figure.savefig(path, dpi=110)
