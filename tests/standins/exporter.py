"""A server of exporter pages, and pages for it to serve."""

import gzip

from tests.support.loopback import LoopbackServer, send

NODE_PAGE = """\
node_cpu_seconds_total{cpu="0",mode="idle"} 100
node_cpu_seconds_total{cpu="0",mode="user"} 7
node_cpu_seconds_total{cpu="1",mode="idle"} 50
node_filesystem_avail_bytes{fstype="ext4",mountpoint="/"} 5.24288e+08
node_filesystem_avail_bytes{fstype="xfs",mountpoint="/scratch"} 1.048576e+08
node_filesystem_avail_bytes{fstype="squashfs",mountpoint="/opt/image"} 0
node_filesystem_size_bytes{fstype="ext4",mountpoint="/"} 1.048576e+09
node_filesystem_size_bytes{fstype="xfs",mountpoint="/scratch"} 1.048576e+09
node_filesystem_size_bytes{fstype="squashfs",mountpoint="/opt/image"} 4096
node_load1 1.5
node_uname_info{nodename="box7"} 1
"""


def lines(labels, prefix="DCGM_FI_DEV_", **values):
    return "".join(f"{prefix}{name}{{{labels}}} {value}\n" for name, value in values.items())


def dcgm_page(host="gpu01", cards=2):
    values = {"SM_CLOCK": 1410, "GPU_UTIL": 97, "FB_FREE": 1000, "FB_USED": 3000, "VGPU_LICENSE_STATUS": 0}
    return "".join(
        lines(f'gpu="{index}",UUID="GPU-{index}",Hostname="{host}"', **{name: value})
        for name, value in values.items()
        for index in range(cards)
    )


class Pages(LoopbackServer):
    """Serves `pages` by path: text, or a function of the handler."""

    def __init__(self, tls=None):
        self.pages, self.requests = {}, []
        super().__init__(self.respond, tls)
        self.server.socket.listen(512)

    def respond(self, handler):
        self.requests.append((handler.path, handler.headers))
        page = self.pages.get(handler.path)
        if callable(page):
            page(handler)
        elif page is None:
            send(handler, 404, b"")
        else:
            data = page if isinstance(page, bytes) else page.encode()
            send(handler, 200, gzip.compress(data), {"Content-Encoding": "gzip"})
