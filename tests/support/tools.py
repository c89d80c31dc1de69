import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"


def unavailable(why):
    """Skips for a user. CI has everything, so there a skip would hide a broken set-up."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip: {why}")
    pytest.skip(why)


def program(name):
    path = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    return path or unavailable(f"{name} is not installed")


def wait_for(condition, what, seconds=45):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


def alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_text())
    except OSError:
        return False
