"""Groups of one or several nodes in this process, driven from one thread."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import collective
from tests.cuda.gpus import PATIENCE, names

# Each gives the devices of each node.
LAYOUTS = {
    "four GPUs": lambda: [names(4)],
    "a shared GPU and a CPU": lambda: [["cuda:0", "cpu", "cuda:0"]],
    "mixed nodes": lambda: [names(2), ["cpu"], [names(3)[2], "cpu"]],
}


def on_cpus(layout):
    return [["cpu"] * len(node) for node in layout]


class Group(ExitStack):
    def __init__(self, layout, **options):
        super().__init__()
        if len(layout) > 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                options["address"] = f"127.0.0.1:{probe.getsockname()[1]}"
        options |= {"num_nodes": len(layout), "environ": False, "timeout": PATIENCE}
        nodes = [
            collective.connect(node_rank=i, devices=d, **options) for i, d in enumerate(layout)
        ]
        with ThreadPoolExecutor(len(nodes)) as threads:
            self.coordinators = list(threads.map(self.enter_context, nodes))
        self.clients = [client for node in self.coordinators for client in node.clients]

    def __exit__(self, *error):
        for work in [coordinator.close() for coordinator in self.coordinators]:
            work.wait(PATIENCE)
        return super().__exit__(*error)

    def each(self, call):
        """`call(client)` gives a Work, or a Work and what stands for its result; by rank."""
        results = []
        for made in [call(client) for client in self.clients]:
            work, *instead = made if isinstance(made, tuple) else [made]
            results.append([work.wait(PATIENCE), *instead][-1])
        return results
