"""gpudeck as deploy/ sets it up: the systemd units' commands and variables, behind the nginx example."""

import os
import re
import shlex
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager

import httpx

from tests.support.deck import Deck
from tests.support.ports import free_port, listening
from tests.support.tools import ROOT, program, wait_for

DEPLOY = ROOT / "deploy"
PREFIX = "/gpudeck"
UNITS = ("gpudeck-web", "gpudeck-beat", "gpudeck-worker@polls", "gpudeck-worker@actions")


class Proxied(Deck):
    def __init__(self, folder):
        super().__init__(folder)
        self.tls_port, self.plain_port = free_port(), free_port()
        self.origin = f"https://127.0.0.1:{self.tls_port}"
        self.direct, self.url = self.url, self.origin + PREFIX
        example = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd/gpudeck.env").read_text(), re.MULTILINE))
        self.env = example | self.env | {"GPUDECK_LOG_FORMAT": "json"}
        self.env["GPUDECK_URL"] = example["GPUDECK_URL"].replace("https://gpus.example.org", self.origin)
        self.units = {}

    def client(self, **options):
        trusted = ssl.create_default_context(cafile=self.folder / "fullchain.pem")
        return httpx.Client(verify=trusted, timeout=60, **options)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start_unit(self, name):
        template, _, instance = name.partition("@")
        unit = (DEPLOY / f"systemd/{template}{instance and '@'}.service").read_text()
        arguments = shlex.split(re.search(r"^ExecStart=\S+ (.*)", unit, re.MULTILINE)[1].replace("%i", instance))
        port = ["--port", str(self.port)] if "web" in arguments else []
        self._start(name, [self.executable, *arguments, *port])

    def start_nginx(self):
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        command = [program("openssl"), *request.split(), "-keyout", "privkey.pem", "-out", "fullchain.pem"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        site = (DEPLOY / "nginx.conf").read_text()
        for example, here in {
            "127.0.0.1:8000": f"127.0.0.1:{self.port}",
            "listen 80": f"listen 127.0.0.1:{self.plain_port}",
            "listen 443": f"listen 127.0.0.1:{self.tls_port}",
            "https://gpus.example.org": self.origin,
            "/etc/ssl/gpudeck": self.folder,
            "/var/log/nginx": self.folder,
        }.items():
            assert example in site
            site = site.replace(example, str(here))
        spools = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        user = "user root;" if os.geteuid() == 0 else ""  # or its workers could not enter the test's folder
        main = f"{user} daemon off; pid nginx.pid; events {{}} http {{ {spools} access_log off;\n{site} }}"
        (self.folder / "nginx.conf").write_text(main)
        self._start("nginx", [program("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"])
        wait_for(lambda: listening(self.tls_port) or self.units["nginx"].poll() is not None, "nginx")
        assert self.units["nginx"].poll() is None, self.log("nginx")

    def _start(self, name, command):
        with (self.folder / f"{name}.log").open("a") as log:
            self.units[name] = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)

    def stop_unit(self, name):
        process = self.units.pop(name)
        process.terminate()
        try:
            return process.wait(30)
        finally:
            process.kill()


@contextmanager
def proxied(folder):
    with ExitStack() as stack:
        site = stack.enter_context(closing(Proxied(folder)))
        for name in ("nginx", *UNITS):
            stack.callback(lambda name=name: name in site.units and site.stop_unit(name))
        site.start_nginx()
        yield site
