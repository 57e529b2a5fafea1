"""A node of an elastic job. It reads orders from its input, and reports on its output."""

import functools
import importlib
import itertools
import json
import logging
import os
import signal
import sys
import threading
import time

import numpy as np

import collective
from collective.train import progress, transfer

# A node reaches the first phases in every step, and the later ones only when a node joins.
STEP_PHASES = "block", "backward", "commit", "apply", "end of a loop"
MEMBER_PHASES = "reform", "levelling", "save", "sending"
JOINER_PHASES = "first levelling", "receiving", "load"
STEPS_PER_LOOP = 20

_orders = {}
_printing = threading.Lock()


def say(**event):
    with _printing:
        print(json.dumps(event), flush=True)


def reach(phase):
    """With a delay, the signal falls somewhere in what comes next."""
    if order := _orders.pop(phase, None):
        say(struck=phase)
        strike = functools.partial(os.kill, os.getpid(), order["signal"])
        threading.Timer(order["delay"], strike).start() if order["delay"] else strike()


def main(kind, ranks, orders, plant, options):
    _orders.update(orders)
    threading.Thread(target=_listen, daemon=True).start()
    logging.getLogger("collective").setLevel(logging.ERROR)
    loops, leaving = [], []

    def leave(*_):
        leaving.append(True)
        for elastic in loops:
            elastic.leave()

    signal.signal(signal.SIGTERM, leave)
    _instrument(plant)
    module = importlib.import_module(f"{__package__}.{kind}")
    try:
        module.connect(functools.partial(_train, module, loops, leaving), ranks, **options)
    except collective.PeerLostError as error:
        say(error=str(error))


def _listen():
    for line in sys.stdin:
        _orders.update(json.loads(line))
        say(is_armed=True)
    os._exit(1)


def _instrument(plant):
    def after(owner, name, phase):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *args, **named: (inner(*args, **named), reach(phase))[0])

    transfer._LEAST_PIECE_BYTES = 1 << 16
    after(progress.Progress, "vote", "commit")
    after(progress.Progress, "_end", "end of a loop")
    after(progress.Progress, "_gather", "levelling")
    after(progress.Progress, "_gather", "first levelling")
    after(collective.Client, "reform", "reform")
    after(transfer._Route, "start", "sending")
    after(transfer, "_put_together", "receiving")
    if plant:
        # This takes a step that has failed for one that is over.
        abort = progress.Progress.abort

        def skip(self, error):
            self.number += 1
            return abort(self, error)

        progress.Progress.abort = skip


class _Ending:
    """This is the part of the state that is loaded first. It says where the last loop stops."""

    stop = None

    def state_dict(self):
        return self.stop

    def load_state_dict(self, stop):
        self.stop = stop
        say(has_loaded=True)
        reach("load")


class _Tail:
    """This is saved last."""

    def state_dict(self):
        reach("save")

    def load_state_dict(self, _):
        pass


def _train(module, loops, leaving, client):
    model, ending, epoch = module.Model(), _Ending(), None
    loops.append(elastic := model.elastic(client, ending, _Tail()))
    if leaving:
        elastic.leave()
    for stop in itertools.count(STEPS_PER_LOOP, STEPS_PER_LOOP):
        for step in elastic.steps(stop):
            with step:
                reach("block")
                model.backward(step.number, lambda: reach("backward"))
                is_last = step.client.all_reduce("end" in _orders, "or").wait()
            if not step.committed:
                say(failed=step.number)
                continue
            model.apply(lambda: reach("apply"))
            ending.stop = stop if is_last else ending.stop
            if step.client.epoch != epoch or step.number % 5 == 0:
                epoch = step.client.epoch
                say(committed=step.number, size=step.client.world_size)
            time.sleep(0.002)
        if elastic._progress._has_left:
            return say(has_left=True)
        if ending.stop == stop:
            return say(steps=stop, weights=np.asarray(model.weights()).tobytes().hex())
