"""The benchmark's sections on the backend of torch.distributed."""

from collections import defaultdict
from collections.abc import Sequence

from benchmarks.launching import json_lines, run_nodes
from benchmarks.tables import MIB, TRANSPORTS, Table, cells, size_text

# A row that is not here is labelled with its name.
_LABELS = {
    "send_recv": "`send` and `recv`, one round trip",
    "new_group": "`new_group` and a barrier on it",
    "all_reduce_async": "`all_reduce`, `async_op` and `wait()`",
    "all_reduce_future": "`all_reduce`, `get_future().wait()`",
    "all_reduce_coalesced": "`all_reduce`, two tensors coalesced",
    "all_gather_coalesced": "the same, two tensors coalesced",
    "reduce_scatter_coalesced": "the same, two such tensors coalesced",
    "all_reduce_functional": "`all_reduce`, functional",
    "all_reduce_sparse": "`all_reduce`, sparse",
    "all_to_all_single_split": "`all_to_all_single` with uneven splits",
    "all_to_all_single_routed": "the same, with 32 KiB more and new splits in each call",
    "ddp": "DDP",
    "ddp_bucket_view": "DDP with `gradient_as_bucket_view`",
    "pipeline": "a pipeline, 1F1B",
}


def _label(row: str) -> str:
    return _LABELS.get(row, f"`{row}`")


def calls(
    rounds: int,
    only: Sequence[str] = (),
    sizes: Sequence[int] = (8, 4 * MIB),
    transports: Sequence[str] = tuple(TRANSPORTS),
) -> list[Table]:
    header = ["call"]
    found: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    arguments = [str(rounds), *only, "--sizes", *map(str, dict.fromkeys(sizes))]
    for transport in transports:
        header += ["Gloo", f"collective, {TRANSPORTS[transport]}"]
        for line in json_lines(run_nodes(2, transport, "-m", "benchmarks.torch_calls", *arguments)):
            found[line["bytes"]][line["row"]] += cells(line, ["gloo", "ours"])
    tables = []
    for nbytes, rows in found.items():
        what = f"{size_text(nbytes)} for each rank" if nbytes else "no data"
        title = f"Calls through torch.distributed: {what}, 2 processes"
        note = "Destroying a new group is not timed." if "new_group" in rows else ""
        lines = [[_label(row), *times] for row, times in rows.items()]
        tables.append(Table(title, header, lines, note=note))
    return tables


def steps(
    rounds: int, only: Sequence[str] = (), transports: Sequence[str] = tuple(TRANSPORTS)
) -> list[Table]:
    rows = []
    for transport in transports:
        output = run_nodes(2, transport, "-m", "benchmarks.torch_steps", str(rounds), *only)
        for line in json_lines(output):
            gloo, ours, free = (f"{line[name] * 1e3:,.1f} ms" for name in ("gloo", "ours", "free"))
            ours += f" ({line['gloo'] / line['ours']:.2f}x)"
            free += f" ({line['gloo'] / line['free']:.2f}x)"
            rows.append([_label(line["row"]), TRANSPORTS[transport], gloo, ours, free])
    header = ["step", "our transport", "Gloo", "collective", "sending nothing"]
    note = (
        "DDP has 101 MB of gradients and a batch of 8. The others train a transformer of 4 blocks "
        "and 3.2 million parameters: `fully_shard` on 128 tokens for each rank, and the pipeline "
        "in 2 stages on 4 microbatches of 128 tokens. A pipeline that sends nothing also has no "
        "bubble, so no backend can reach its time."
    )
    return [Table("Training steps, 2 processes", header, rows, note=note)]
