"""The demo's own home and environment, so that it can neither see nor touch a real installation."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dashboard.cli.startup import fail

MARKER = "demo"
# Celery takes its broker from its own variables before any setting.
_FOREIGN = ("GPUDECK_", "DATABASE_URL", "REDIS_URL", "EMAIL_", "CELERY_", "DJANGO_")
_HARMLESS = ("GPUDECK_TIME_ZONE",)
# The backfill writes each resolution only this far back, and a demo left running stays small.
_RETENTION = {"GPUDECK_METRICS_RAW_HOURS": "3", "GPUDECK_METRICS_5MIN_DAYS": "2", "GPUDECK_RETENTION_DAYS": "60"}


def forget_real_settings() -> None:
    for name in list(os.environ):
        if name.startswith(_FOREIGN) and name not in _HARMLESS:
            del os.environ[name]
    os.environ.update(_RETENTION)
    os.environ["no_proxy"] = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
    )


@contextlib.contextmanager
def fresh_home(port: int) -> Iterator[Path]:
    """One for each port, so that demos can run side by side. It is deleted afterwards."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gpudeck", f"demo-{port}").expanduser().absolute()
    with contextlib.ExitStack() as stack:
        try:
            home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(home.with_suffix(".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (home / MARKER).is_file() and not home.is_symlink():  # left by a demo that was killed
                shutil.rmtree(home)
            elif home.is_symlink() or (home.exists() and any(home.iterdir())):
                fail(f"{home} is not a demo's, so it is left alone. Move it, or choose another --port.")
            home.mkdir(mode=0o700, exist_ok=True)
            (home / MARKER).write_text("The data here is simulated, and is deleted when the demo stops.\n")
        except BlockingIOError:
            fail(f"another demo is running on port {port}. Stop it, or choose another --port.")
        except OSError as error:
            fail(f"cannot make the demo's folder {home}: {error.strerror}. XDG_CACHE_HOME moves it.")
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        os.environ["GPUDECK_HOME"] = str(home)
        yield home
