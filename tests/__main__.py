"""`make test`: the whole suite, in three shares. Arguments go to pytest.

Tests cost up to twice the CPU time when more of them run than there are cores. So the in-process share runs first and
alone. The other two often wait for real servers, and run at the same time.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing

import pytest

from tests.support.services import Postgres, Redis

SERVICES = {"GPUDECK_TEST_DATABASE_URL": Postgres, "GPUDECK_TEST_REDIS_URL": Redis}
ON_SQLITE = os.environ | dict.fromkeys(SERVICES, "")


def run_shares(arguments, on_postgresql):
    def command(share, processes):
        return [sys.executable, "-m", "pytest", "--share", share, "-n", processes, *arguments]

    print("== In process, on SQLite", flush=True)
    yield subprocess.call(command("in-process", "auto"), env=ON_SQLITE)
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(command("embedded", "0"), env=ON_SQLITE, stdout=output, stderr=output) as embedded:
            print("== Scaled mode: PostgreSQL and Redis", flush=True)
            yield subprocess.call(command("scaled", "3"), env=on_postgresql)
        output.seek(0)
        print("== Embedded mode: SQLite and the filesystem broker", output.read(), sep="\n")
        yield embedded.returncode


def main(arguments):
    with ExitStack() as stack:
        try:
            services = {
                name: os.environ.get(name) or stack.enter_context(closing(service())).url
                for name, service in SERVICES.items()
            }
        except pytest.skip.Exception as missing:
            print(f"Running on SQLite alone, without the tests of scaled mode: {missing}.", flush=True)
            return subprocess.call([sys.executable, "-m", "pytest", "-n", "auto", *arguments], env=ON_SQLITE)
        statuses = set(run_shares(arguments, os.environ | services))
    if pytest.ExitCode.OK in statuses:  # a selection may have no test in one of the shares
        statuses.discard(pytest.ExitCode.NO_TESTS_COLLECTED)
    return max(statuses, key=abs)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
