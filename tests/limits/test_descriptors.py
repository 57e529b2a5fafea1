"""A descriptor that the kernel drops on its way to a process names that process's limit."""

from tests.processes import Forked

NO_ROOM = """
import asyncio, os, resource, socket
from collective.transport import sharing
from collective.transport.sockets import explain

async def main():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    socket.send_fds(theirs, [bytes([1])], [theirs.fileno()])
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, lowest_free))
    try:
        await sharing.accept(ours, None)
    except OSError as error:
        print(explain(error), flush=True)

asyncio.run(main())
"""


def test_rings_that_do_not_arrive_name_the_limit_of_open_files():
    with Forked(NO_ROOM) as child:
        assert "open files (raise `ulimit -n`)" in child.stdout.readline()
