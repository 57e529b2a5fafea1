"""The picture of a sweep."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from collective.errors import ConfigError


def check_plot(path: Path, op: str) -> None:
    """Refuse before the sweep what would fail after it."""
    if op == "barrier":
        raise ConfigError("a barrier has no sizes to plot.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot needs a .png, .svg or .pdf file, not {str(path)!r}.")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ConfigError(f"--plot cannot write {str(path)!r}. Check that its directory exists.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")


def draw(report: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("{op}, {dtype}; ranks: {ranks}, nodes: {nodes}".format_map(report))
    panels = {"time_us": "time of the slowest rank (µs)", "busbw": "bus bandwidth (GB/s)"}
    for index, (key, label) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, 2, index, xlabel="size", ylabel=label)
        for mode in ("out_of_place", "in_place"):
            points = sorted((row["bytes"], row[mode][key]) for row in report["rows"] if row[mode])
            if points:
                axes.plot(*zip(*points, strict=True), marker="o", label=mode.replace("_", " "))
        axes.set_xscale("log", base=32)
        axes.set_yscale("log" if key == "time_us" else "linear")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: _size(size)))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def _size(size: float) -> str:
    power = sum(size >= 1024**n for n in (1, 2, 3))
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
