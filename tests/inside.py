"""Ways into a client's actors, for the tests that plant a fault or look for leftovers."""

import threading


def mailboxes(client):
    return client._system._mail


def actor(client, name):
    """The coordinator, the node or the lifecycle."""
    return getattr(mailboxes(client), name).handle.__self__


def communicator(client):
    return actor(client, "coordinator")._groups[client._queue.group.id]


def departed(client):
    """The ranks that the client's node knows to have left its group."""
    return communicator(client).departures.why


def on_loop(client, job):
    """Run `job` on the runtime's thread, and wait until it has begun."""
    begun = threading.Event()
    client._system._runtime.loop.call_soon_threadsafe(lambda: (begun.set(), job()))
    assert begun.wait(30)


def intercept(client, kind, instead):
    """Have the world's communicator call `instead` on the peers' messages of this kind."""
    world = communicator(client)
    hear = world.hear
    world.hear = lambda node, message: instead() if type(message) is kind else hear(node, message)
