"""Each node's dcgm-exporter and node_exporter pages."""

from functools import cache

from dashboard.demo.protocols import Reply, Request
from dashboard.demo.simulation.hardware import CPUS_PER_GPU, MEMORY_MIB_PER_GPU, Node, Platform
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.telemetry import Card, read_card, read_host
from dashboard.demo.simulation.workloads import Job, stable_uuid

TEXT = "text/plain; version=0.0.4"
BULKY_BYTES_PER_GPU = 5_500  # 44 kB for eight
DISK_BYTES = 7_680_000_000_000
_UNREAD = (
    "DEV_SM_CLOCK DEV_MEM_CLOCK DEV_MEMORY_TEMP DEV_TOTAL_ENERGY_CONSUMPTION DEV_PCIE_REPLAY_COUNTER DEV_MEM_COPY_UTIL "
    "DEV_ENC_UTIL DEV_DEC_UTIL DEV_NVLINK_BANDWIDTH_TOTAL DEV_VGPU_LICENSE_STATUS PROF_PIPE_TENSOR_ACTIVE "
    "PROF_DRAM_ACTIVE PROF_PCIE_TX_BYTES PROF_PCIE_RX_BYTES PROF_SM_ACTIVE PROF_SM_OCCUPANCY PROF_PIPE_FP16_ACTIVE"
)


@cache  # no larger than the fleet
def _card_labels(name: str, index: int, product: str) -> str:
    return (
        f'gpu="{index}",UUID="GPU-{stable_uuid(name, index)}",pci_bus_id="00000000:{0x18 + 0x13 * index:02X}:00.0",'
        f'device="nvidia{index}",modelName="{product}",Hostname="{name}",DCGM_FI_DRIVER_VERSION="570.133.20"'
    )


def _workload_labels(job: Job | None) -> str:
    if job is None:
        return ""
    if job.platform is Platform.SLURM:
        return f',hpc_job="{job.id}"'
    return f',container="main",namespace="{job.namespace}",pod="{job.pod_name}"'


def _family(name: str, samples: list[tuple[str, float]], kind: str = "gauge") -> str:
    lines = (f"{name}{{{labels}}} {value}\n" if labels else f"{name} {value}\n" for labels, value in samples)
    return f"# HELP {name} Simulated.\n# TYPE {name} {kind}\n{''.join(lines)}"


class Exporters:
    refusal = None  # like the real ones, they ask for no token

    def __init__(self, world: World, *, bulky: bool) -> None:
        self.world, self.bulky = world, bulky
        self._idle_seconds: dict[str, tuple[int, float]] = {}  # by node: when it was last read, and its counter then

    def answer(self, request: Request) -> Reply:
        match request.method, *request.path:
            case "GET", name, "dcgm" | "node" as exporter, "metrics" if name in self.world.nodes:
                page = self._dcgm if exporter == "dcgm" else self._host
                return Reply(page(self.world.nodes[name]), content_type=TEXT)
        return Reply("404 page not found", 404)

    def _cards(self, node: Node) -> list[tuple[Job | None, Card]]:
        jobs = [self.world.running.get(node.holders.get(index, 0)) for index in range(node.size)]
        return [
            (job, read_card(node.pool, job, job.slots.index((node, index)) if job else 0, self.world.now))
            for index, job in enumerate(jobs)
        ]

    def _dcgm(self, node: Node) -> str:
        families: dict[str, list[tuple[str, float]]] = {}
        labels = []
        for index, (job, card) in enumerate(self._cards(node)):
            labels.append(_card_labels(node.name, index, node.pool.product) + _workload_labels(job))
            values = {
                "GPU_UTIL": card.util_pct,
                "FB_USED": card.memory_mib,
                "FB_FREE": node.pool.memory_mib - card.memory_mib,
                "GPU_TEMP": card.temp_c,
                "POWER_USAGE": card.power_w,
                "XID_ERRORS": node.xids.get(index, 0),
                "ECC_DBE_VOL_TOTAL": 0,
                "ROW_REMAP_FAILURE": 0,
                "CLOCKS_EVENT_REASONS": int(not card.util_pct),
            }
            for name, value in values.items():
                families.setdefault(name, []).append((labels[-1], value))
        page = "".join(_family(f"DCGM_FI_DEV_{name}", samples) for name, samples in families.items())
        for name in _UNREAD.split() if self.bulky else ():
            if len(page) < BULKY_BYTES_PER_GPU * node.size:
                page += _family(f"DCGM_FI_{name}", [(text, 0) for text in labels])
        return page

    def _host(self, node: Node) -> str:
        host, now = read_host(node.name, (card for _, card in self._cards(node))), self.world.now
        then, idle = self._idle_seconds.get(node.name, (now, 1e6))
        idle += (now - then) * (1 - host.cpu_pct / 100)
        self._idle_seconds[node.name] = now, idle
        cpus, memory = node.size * CPUS_PER_GPU, node.size * MEMORY_MIB_PER_GPU * 2**20
        disk = 'device="/dev/nvme1n1",fstype="xfs",mountpoint="/scratch"'
        modes = ("idle", "iowait", "irq", "nice", "softirq", "steal", "system", "user")[: None if self.bulky else 1]
        counters = [
            (f'cpu="{cpu}",mode="{mode}"', round(idle, 2) * (mode == "idle")) for cpu in range(cpus) for mode in modes
        ]
        gauges = {
            "uname_info": (f'nodename="{node.name}",sysname="Linux"', 1),
            "load1": ("", round(cpus * host.cpu_pct / 100, 2)),
            "memory_MemTotal_bytes": ("", memory),
            "memory_MemAvailable_bytes": ("", int(memory * (1 - host.memory_pct / 100))),
            "filesystem_size_bytes": (disk, DISK_BYTES),
            "filesystem_avail_bytes": (disk, int(DISK_BYTES * (1 - host.disk_pct / 100))),
        }
        page = "".join(_family(f"node_{name}", [sample]) for name, sample in gauges.items())
        return page + _family("node_cpu_seconds_total", counters, "counter")
