"""`make test`: the whole suite, shared between SQLite and a throw-away PostgreSQL and Redis. Arguments go to pytest.

The two shares run at the same time, because the one on PostgreSQL mostly waits for real servers.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing

import pytest

from tests.support.services import Postgres, Redis

SERVICES = {"GPUDECK_TEST_DATABASE_URL": Postgres, "GPUDECK_TEST_REDIS_URL": Redis}
PYTEST = [sys.executable, "-m", "pytest", "--dist=loadgroup", "--no-loadscope-reorder"]


def main(arguments):
    with ExitStack() as stack:
        try:
            scaled = {
                name: os.environ.get(name) or stack.enter_context(closing(service())).url
                for name, service in SERVICES.items()
            }
        except pytest.skip.Exception as missing:
            print(f"The tests that need PostgreSQL and Redis are left out: {missing}.", flush=True)
            return subprocess.call([*PYTEST, "-n3", *arguments], env=os.environ | dict.fromkeys(SERVICES, ""))
        output = stack.enter_context(tempfile.TemporaryFile("w+"))
        on_postgresql = stack.enter_context(
            subprocess.Popen(
                [*PYTEST, "-n4", "--share", *arguments], env=os.environ | scaled, stdout=output, stderr=output
            )
        )
        print("== SQLite and the filesystem broker", flush=True)
        command = ["nice", *PYTEST, "-n2", "--share", *arguments]  # real servers get the processor first
        statuses = {subprocess.call(command, env=os.environ | dict.fromkeys(SERVICES, ""))}
        print("== PostgreSQL and Redis", flush=True)
        statuses.add(on_postgresql.wait())
        output.seek(0)
        print(output.read())
    if pytest.ExitCode.OK in statuses:  # a selection may have no test in one of the shares
        statuses.discard(pytest.ExitCode.NO_TESTS_COLLECTED)
    return max(statuses, key=abs)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
