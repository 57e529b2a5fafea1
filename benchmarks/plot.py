"""The all-reduce tables as a picture."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.tables import HEADINGS, SIZES, Table, size_text

_COLORS = {"gloo": "#999999", "mpi": "#333333", "ours": "#0072b2", "empty": "#009e73"}


def plot(tables: Sequence[Table], path: str) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, table in zip(figure.subplots(1, len(tables)), tables, strict=True):
        names = [name for name in _COLORS if name in table.figures[0]]
        width = 0.8 / len(names)
        for index, name in enumerate(names):
            speeds = [times["mpi"] / times[name] for times in table.figures]
            places = [size + (index + 0.5) * width - 0.4 for size in range(len(SIZES))]
            label = HEADINGS[name].replace("`", "")
            bars = axes.bar(places, speeds, width, color=_COLORS[name], label=label)
            axes.bar_label(bars, fmt="%.2f" if name != "mpi" else "", fontsize=7, padding=1)
        axes.set_xticks(range(len(SIZES)), [size_text(size) for size in SIZES])
        axes.set(title=table.title, ylabel="speed relative to Open MPI")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
        axes.margins(y=0.25)
    figure.savefig(path, dpi=110)
