"""A node of `test_long_link.py`. It prints what each node has chosen, and its results."""

import hashlib
import json

import numpy as np
import psutil

import collective
from collective.transport import streams

# A busy machine must not cost a stream.
streams._SPARE_SECONDS = 30

with collective.connect() as coordinator:
    client = coordinator.client
    x = np.random.default_rng(client.rank).standard_normal(600_000, np.float32)
    results = [client.all_reduce(x[:count]).wait() for count in (5, 20_000, len(x))]
    # The connection to the orchestrator is left out.
    ends = [each for each in psutil.Process().net_connections("tcp") if each.raddr]
    to_node_1 = [each for each in ends if each.raddr.ip == "192.0.2.2" and each.laddr.port != 29400]
    report = {
        "streams": len(to_node_1),
        "window": client._queue.group.setting.window(256 << 10),
        "bits": [hashlib.sha256(result).hexdigest() for result in results],
    }
    print(json.dumps({"nodes": client.all_gather(report, ragged=True).wait()}))
