"""A folder that can run out of space."""

import errno
import resource
import sqlite3
import subprocess
from contextlib import closing, contextmanager


class Disk:
    """A small tmpfs. Where mounting is not allowed, a limit on the size of files stands in for it."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=48m,mode=700", "tmpfs", folder]
        self.mounted = subprocess.run(mount, capture_output=True).returncode == 0

    @contextmanager
    def full(self, pids):
        try:
            path = self.folder / "gpudeck.sqlite3"
            with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
                # SQLite goes on writing in the space that its log already has, so that is emptied first.
                while True:
                    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                    database.execute("BEGIN IMMEDIATE")
                    if not path.with_name(f"{path.name}-wal").stat().st_size:
                        break
                    database.execute("ROLLBACK")
                self._fill(pids)
            yield
        finally:
            (self.folder / "filler").unlink(missing_ok=True)
            self._limit(pids, resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def _fill(self, pids):
        if not self.mounted:
            self._limit(pids, 0)
            return
        with (self.folder / "filler").open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(2**20))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def _limit(self, pids, size):
        for pid in () if self.mounted else pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def close(self):
        if self.mounted:
            subprocess.run(["umount", "--lazy", self.folder], check=True)
