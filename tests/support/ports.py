"""Loopback ports for the servers that tests start, and for addresses at which nothing must answer.

A port from the system's own choice could go to another test's server or connection while ours is yet to start, or is
stopped. So each test process takes a block of its own, below the range that the system chooses from.
"""

import socket
from contextlib import suppress
from functools import cache
from itertools import cycle, islice

FIRST, END, BLOCK = 20_000, 32_000, 500


@cache
def _own_block():
    """The socket on the block's first port is the claim, which lasts as long as this process."""
    for first in range(FIRST, END, BLOCK):
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", first)), cycle(range(first + 1, first + BLOCK))
    raise RuntimeError(f"every block of ports from {FIRST} to {END} is taken")


def _can_bind(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def free_port(count=1):
    """The first of `count` free ports in a row."""
    claim, ports = _own_block()
    row = []
    for port in filter(_can_bind, islice(ports, BLOCK + count)):
        row = [*row, port] if row and row[-1] == port - 1 else [port]
        if len(row) == count:
            return row[0]
    raise RuntimeError(f"no {count} free ports in the block from {claim.getsockname()[1]}")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
