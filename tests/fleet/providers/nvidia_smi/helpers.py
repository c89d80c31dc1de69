import socket
import subprocess
from contextlib import contextmanager

from fleet.providers.nvidia_smi.adapter import NvidiaSmiAdapter
from fleet.providers.utils.deadline import Deadline
from tests.support.tools import program

HERE = socket.gethostname()
LOST = "Unable to determine the device handle for GPU{}0000:02:00.0: Unknown Error\n"


def adapter(facts=None, **given):
    return NvidiaSmiAdapter(NvidiaSmiAdapter.with_defaults(given), {} if facts is None else facts, Deadline(60))


def tags(**children):
    return "".join(f"<{name}>{text}</{name}>" for name, text in children.items())


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@contextmanager
def sleeping_process(folder):
    """A real process, with a name that could confuse a reader of /proc."""
    program("ps")
    (link := folder / "a) b\n* (c").symlink_to(program("sleep"))
    with subprocess.Popen(["sleep", "600"], executable=link) as child:
        try:
            yield child
        finally:
            child.kill()
