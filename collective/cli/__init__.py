"""The `collective` command. Each subcommand is imported only when it runs."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from collective.cli.exits import plain_errors

__all__ = ["main"]

app = typer.Typer(
    help="Start, inspect and measure jobs. Every command reads the COLLECTIVE_* variables.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Nodes = Annotated[int | None, Option("--nodes", "-n", metavar="N", help="Node processes to start.")]
Devices = Annotated[
    str | None,
    Option(
        "--devices", "-d", metavar="D", help='Each node\'s: a count, "cuda" or "cuda:0,cuda:1".'
    ),
]
JobAddress = Annotated[
    str | None,
    Argument(metavar="ADDRESS", help="HOST:PORT. Without one, this user's jobs on this host."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def main() -> None:
    with plain_errors():
        app(prog_name="collective")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _typed_flags(context: typer.Context) -> dict[str, Any]:
    """Return the values of the flags on the command line, by their long names."""
    return {
        f"--{name.replace('_', '-')}": value
        for name, value in context.params.items()
        if name != "op" and getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file.")],
    args: Annotated[list[str] | None, Argument(metavar="ARGS", help="Passed on untouched.")] = None,
    nodes: Nodes = None,
    devices: Devices = None,
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Meet here, not at a free loopback port.")
    ] = None,
    module: Annotated[bool, Option("--module", "-m", help="SCRIPT names a module.")] = False,
) -> None:
    """Run a Python script as the nodes of one job on this host."""
    from collective.cli.launch import launch, python_command

    options = _given(num_nodes=nodes, devices=devices, address=address)
    sys.exit(launch(python_command([script, *(args or ())], module), options))


@app.command()
def serve(
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
    ] = None,
) -> None:
    """Run a stand-alone orchestrator for any number of jobs."""
    from collective.cli.serve import serve_until_stopped

    serve_until_stopped(_given(address=address))


@app.command()
def status(
    address: JobAddress = None,
    json: Json = False,
    watch: Annotated[bool, Option("--watch", help="Ask again every second.")] = False,
    stacks: Annotated[
        bool, Option("--stacks", help="Add the Python stack of each rank that others wait for.")
    ] = False,
) -> None:
    """Show each job's members, their calls, and who waits for whom."""
    from collective.cli.status import show_status

    show_status(_given(address=address), as_json=json, watch=watch, stacks=stacks)


@app.command()
def metrics(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve. Port 0 takes a free one.")
    ],
    address: JobAddress = None,
) -> None:
    """Serve the jobs' counters to Prometheus."""
    from collective.cli.metrics import serve_metrics

    serve_metrics(_given(address=address), listen)


@app.command()
def bench(
    context: typer.Context,
    op: Annotated[str, Argument(metavar="OP", help="A collective's name, send_recv, or links.")],
    nodes: Nodes = None,
    devices: Devices = None,
    dtype: Annotated[str, Option(metavar="TYPE")] = "float32",
    min_bytes: Annotated[str, Option("--min-bytes", "-b", metavar="SIZE")] = "8",
    max_bytes: Annotated[str, Option("--max-bytes", "-e", metavar="SIZE")] = "128M",
    factor: Annotated[int, Option("--factor", "-f", min=2, help="From size to size.")] = 4,
    sizes: Annotated[
        str | None, Option(metavar="LIST", help="These sizes instead, such as 8,64K,1M.")
    ] = None,
    iters: Annotated[
        int | None, Option(min=1, help="Timed calls of each size; by default, 0.2 s of them.")
    ] = None,
    shared: Annotated[bool, Option("--shared", help="Take arrays from client.empty.")] = False,
    json: Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw a PNG, SVG or PDF.")] = None,
) -> None:
    """Time one operation over a range of sizes, and check its results.

    `links` measures the round trip and the bandwidth between each two hosts instead.
    """
    from collective.cli.bench import Sweep, benchmark, benchmark_links, read_sizes

    if op.lower() == "links":
        sys.exit(benchmark_links(_typed_flags(context), _given(num_nodes=nodes)))
    chosen = read_sizes(sizes, min_bytes, max_bytes, factor)
    sweep = Sweep(op, dtype, chosen, iters, shared, json, str(plot) if plot else None)
    sys.exit(benchmark(sweep, _given(num_nodes=nodes, devices=devices)))


@app.command()
def doctor() -> None:
    """Show what this machine offers, and test it."""
    from collective.cli.doctor import examine

    sys.exit(examine())
