"""An sshd of our own on loopback."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.ports import free_port, listening
from tests.support.tools import program, unavailable, wait_for


@contextmanager
def loopback_sshd(folder, *server_options):
    """Yields the ssh options that sign in to it as root@127.0.0.1.

    They name `folder/ssh_config`, which sends every host name to it unless an earlier entry says otherwise.
    """
    if os.geteuid() != 0:
        unavailable("sshd needs root")
    for key in ("host", "client"):
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    port = free_port()
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(f"Host *\nHostName 127.0.0.1\nPort {port}\n")
    server = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={folder}/client.pub", "StrictModes=no"]
    server += ["PidFile=none", "PasswordAuthentication=no", "UsePAM=yes", *server_options]
    Path("/run/sshd").mkdir(parents=True, exist_ok=True)
    command = [program("sshd"), "-D", "-f", "/dev/null", "-h", folder / "host", *(f"-o{item}" for item in server)]
    with subprocess.Popen(command) as sshd:
        try:
            wait_for(lambda: listening(port), "sshd")
            client = ["-F", str(folder / "ssh_config"), "-o", f"UserKnownHostsFile={folder}/known"]
            yield [*client, "-o", "IdentitiesOnly=yes", "-i", str(folder / "client")]
        finally:
            sshd.terminate()
