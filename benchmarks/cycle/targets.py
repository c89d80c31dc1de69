"""Nodes of eight GPUs and four jobs, behind the demo's dcgm-exporter pages. All follows from the cycle's number."""

import asyncio
import resource
import time
from types import SimpleNamespace

from dashboard.demo.protocols import Request
from dashboard.demo.protocols.exporters import Exporters
from dashboard.demo.simulation.hardware import H100, Node, Platform
from dashboard.demo.simulation.telemetry import Card, noise

INTERVAL = 30
THEIR_INTERVAL = 15  # Prometheus goes by the real clock, and the benchmark must end
GPUS, GPUS_PER_JOB = 8, 2
JOB_CYCLES = 240  # two hours, so some jobs end and start in every cycle


def node_name(number):
    return f"gpu{number:04}"


def job_on(number, index, cycle):
    """The id of the job that holds this GPU, and the cycle in which it started."""
    place = (number * GPUS + index) // GPUS_PER_JOB
    generation, age = divmod(cycle + place * 7, JOB_CYCLES)
    return generation * 100_000 + place + 1, cycle - age


def card_of(number, index, cycle):
    use = 50 + 50 * noise(number * GPUS + index, cycle)
    return Card(round(use), round(1000 + 790 * use), round(33 + use * 0.4), round(80 + 6 * use, 3))


class _Pages(Exporters):
    def __init__(self, nodes, cycle):
        super().__init__(SimpleNamespace(nodes=nodes), bulky=True)
        self.cycle = cycle

    def _cards(self, node):
        number = int(node.name.removeprefix("gpu"))
        jobs = (job_on(number, index, self.cycle)[0] for index in range(GPUS))
        return [
            (SimpleNamespace(platform=Platform.SLURM, id=job), card_of(number, index, self.cycle))
            for index, job in enumerate(jobs)
        ]


def serve(listener, count, our_cycle, their_pages):
    """gpudeck's pages go by `our_cycle`, so that both sides see as much change from one page to the next."""
    nodes = {name: Node(name, H100, GPUS) for name in map(node_name, range(count))}
    began = time.monotonic()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Prometheus keeps a connection to each target

    class Connection(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.request = transport, b""

        def data_received(self, data):
            self.request += data
            if not self.request.endswith(b"\r\n\r\n"):
                return
            request, self.request, cycle = self.request.decode(), b"", our_cycle.value
            if "User-Agent: Prometheus" in request:
                cycle = int(time.monotonic() - began) // THEIR_INTERVAL
                their_pages.value += 1
            reply = _Pages(nodes, cycle).answer(Request("GET", tuple(request.split()[1].split("/")[1:]), {}, None))
            # In chunks and not compressed, as dcgm-exporter sends them.
            head = f"HTTP/1.1 {reply.status} -\r\nContent-Type: {reply.content_type}\r\nTransfer-Encoding: chunked"
            self.transport.write(f"{head}\r\n\r\n{len(reply.body):x}\r\n{reply.body}\r\n0\r\n\r\n".encode())

    async def run():
        server = await asyncio.get_running_loop().create_server(Connection, sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(run())
