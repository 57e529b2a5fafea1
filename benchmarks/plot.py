"""The all-reduce tables as a picture."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.tables import PEERS, Table, size_text

_COLORS = {"gloo": "#999999", "openmpi": "#0072b2", "mpich": "#009e73", "impi": "#e69f00"}


def plot(tables: Sequence[Table], path: str) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, table in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables, strict=True):
        sizes = list(table.figures)
        peers = list(table.figures[sizes[0]])
        width = 0.8 / len(peers)
        for index, peer in enumerate(peers):
            ratios = [table.figures[size][peer] for size in sizes]
            places = [place + (index + 0.5) * width - 0.4 for place in range(len(sizes))]
            # The bars start at 1, so a loss points down.
            heights = [ratio - 1 for ratio in ratios]
            bars = axes.bar(places, heights, width, 1, color=_COLORS[peer], label=PEERS[peer])
            axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], fontsize=7, padding=1)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(sizes)), [size_text(size) for size in sizes])
        axes.set(title=table.title, ylabel="the peer's time over ours", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        axes.use_sticky_edges = False
        axes.margins(y=0.25)
    figure.savefig(path, dpi=110)
