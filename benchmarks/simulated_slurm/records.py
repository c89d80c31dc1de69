"""Whole records in the shapes of slurmrestd v0.0.44, with the fields that nobody reads."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec

Record = dict[str, Any]

PEOPLE, LAB_SIZE = 400, 10
GPUS_PER_NODE = 8
CORES_PER_GPU = 20
MIB_PER_GPU = 128_000
MODELS = ("h100", "a100", "l40s", "h200")
# Placeholders for the numbers that are different in every reply.
_CLOCK, _DRIFT = 7_777_777_777_771, 7_777_777_777_772


@dataclass
class Node:
    name: str
    model: str
    free: list[int] = field(default_factory=lambda: list(range(GPUS_PER_NODE)))


def user_name(person: int) -> str:
    return f"user{person:03}"


def lab_of(person: int, people: int) -> str:
    return f"lab{person % (people // LAB_SIZE):02}"


@dataclass
class Job:
    id: int
    person: int
    model: str
    gpus: int
    limit: int
    submitted: int
    state: str = "PENDING"
    reason: str = "Priority"
    start: int = 0  # while it waits, the scheduler's estimate
    end: int = 0
    held: list[tuple[Node, list[int]]] = field(default_factory=list)
    people: int = PEOPLE  # of its site

    @property
    def owner(self) -> str:
        return user_name(self.person)

    @property
    def account(self) -> str:
        return lab_of(self.person, self.people)


def boxed(number: float | None) -> Record:
    return {"set": number is not None, "infinite": False, "number": number or 0}


def _filled(value: object, names: str) -> Record:
    return dict.fromkeys(names.split(), value)


_EXIT = {"status": ["SUCCESS"], "return_code": boxed(0), "signal": {"id": boxed(None), "name": ""}}
_JOB = {
    **_filled(
        "",
        """admin_comment array_task_string batch_features burst_buffer burst_buffer_state cluster_features comment
        container container_id cpus_per_tres cron dependency excluded_nodes extra failed_node features
        federation_origin federation_siblings_active federation_siblings_viable het_job_id_set licenses
        licenses_allocated mcs_label memory_per_tres network prefer required_nodes resv_name scheduled_nodes
        selinux_context state_description standard_error stderr_expanded system_comment tres_bind tres_freq
        tres_per_node tres_per_socket tres_per_task wckey""",
    ),
    **_filled(
        boxed(0),
        """array_job_id array_max_tasks deadline delay_boot het_job_id het_job_offset max_cpus max_nodes
        tasks_per_tres tasks_per_node tasks_per_board minimum_tmp_disk_per_node preempt_time preemptable_time
        pre_sus_time resize_time suspend_time time_minimum""",
    ),
    **_filled(
        boxed(None),
        """array_task_id cores_per_socket cpu_frequency_minimum cpu_frequency_maximum cpu_frequency_governor
        tasks_per_core tasks_per_socket memory_per_cpu sockets_per_node threads_per_core""",
    ),
    **_filled(boxed(1), "billable_tres cpus_per_task tasks minimum_cpus_per_node"),
    **_filled(0, "core_spec nice required_switches restart_cnt segment_size sockets_per_board"),
    **_filled(0, "thread_spec maximum_switch_wait_time"),
    **_filled(False, "contiguous hold reboot"),
    **_filled(True, "batch_flag requeue"),
    **_filled([], "job_size_str mail_type priority_by_partition shared"),
    **_filled(_EXIT, "derived_exit_code exit_code"),
    **_filled("/dev/null", "standard_input stdin_expanded"),
    "allocating_node": "login1",
    "cluster": "hpc",
    "flags": ["ACCRUE_COUNT_CLEARED", "USING_DEFAULT_ACCOUNT", "USING_DEFAULT_QOS", "USING_DEFAULT_WCKEY"],
    "power": {"flags": []},
    "profile": ["NOT_SET"],
    "qos": "normal",
    "standard_output": "slurm-%j.out",
    "last_sched_evaluation": boxed(_CLOCK),
    "priority": boxed(_DRIFT),
}
_NODE = {
    **_filled(
        "",
        """burstbuffer_network_address cluster_name specialized_cpus extra gpu_spec instance_id instance_type
        mcs_label owner comment reason reason_set_by_user reservation topology""",
    ),
    **_filled(boxed(0), "boot_time tls_cert_last_renewal reason_changed_at resume_after slurmd_start_time"),
    **_filled(0, "specialized_cores cpu_binding specialized_memory res_cores_per_gpu temporary_disk tres_weighted"),
    **_filled(1, "boards threads weight"),
    **_filled([], "cert_flags features active_features"),
    **_filled(GPUS_PER_NODE * CORES_PER_GPU, "cpus effective_cpus"),
    "architecture": "x86_64",
    "energy": {
        **_filled(0, "average_watts base_consumed_energy consumed_energy previous_consumed_energy last_collected"),
        "current_watts": boxed(0),
    },
    "gres_drained": "N/A",
    "next_state_after_reboot": ["INVALID"],
    "operating_system": "Linux 6.12.43-amd64 #1 SMP PREEMPT_DYNAMIC",
    "port": 6818,
    "real_memory": GPUS_PER_NODE * MIB_PER_GPU,
    "sockets": 2,
    "version": "25.11.0",
    "last_busy": boxed(_CLOCK),
    "cpu_load": _DRIFT,
}


def _template(record: Record) -> bytes:
    """To be filled in with `% (clock, drift)`."""
    encoded = msgspec.json.encode(record).replace(b"%", b"%%")
    return encoded.replace(b"%d" % _CLOCK, b"%d").replace(b"%d" % _DRIFT, b"%d")


def _gres(node: Node, slots: list[int]) -> str:
    return f"gpu:{node.model}:{len(slots)}(IDX:{','.join(map(str, slots)) or 'N/A'})"


@cache
def _sockets(slots: tuple[int, ...]) -> msgspec.Raw:
    """Every core of the node is listed, which is what makes a running job's record so long."""
    each = GPUS_PER_NODE * CORES_PER_GPU // 2
    words = ["ALLOCATED" if core // CORES_PER_GPU in slots else "UNALLOCATED" for core in range(2 * each)]
    cores = [[{"index": core, "status": [words[first + core]]} for core in range(each)] for first in (0, each)]
    return msgspec.Raw(msgspec.json.encode([{"index": index, "cores": cores[index]} for index in (0, 1)]))


def _resources(job: Job) -> Record:
    allocation = [
        {
            "index": index,
            "name": node.name,
            "cpus": {"count": len(slots) * CORES_PER_GPU, "used": 0},
            "memory": {"used": 0, "allocated": len(slots) * MIB_PER_GPU},
            "sockets": _sockets(tuple(slots)),
        }
        for index, (node, slots) in enumerate(job.held)
    ]
    return {"select_type": ["CORE"], "nodes": {"count": len(allocation), "allocation": allocation}} if job.held else {}


def job_template(job: Job, **others: Any) -> bytes:
    nodes, cpus, running = -(-job.gpus // GPUS_PER_NODE), job.gpus * CORES_PER_GPU, job.state == "RUNNING"
    tres = f"cpu={cpus},mem={job.gpus * MIB_PER_GPU}M,node={nodes},billing={cpus},gres/gpu={job.gpus}"
    name = f"{('train', 'finetune', 'eval', 'sweep', 'render')[job.id % 5]}-{job.id % 997}"
    folder = f"/scratch/{job.account}/{job.owner}/experiments/{name}"
    options = f"--job-name={name} --partition={job.model} --gpus={job.gpus} --time={job.limit} --chdir={folder}"
    record = {
        **_JOB,
        **_filled(boxed(job.submitted), "accrue_time eligible_time submit_time"),
        **_filled(job.account, "account group_name"),
        **_filled(job.owner, "user_name mail_user"),
        **_filled(10_000 + job.person, "user_id group_id association_id"),
        "job_id": job.id,
        "step_id": {"job_id": boxed(job.id), "step_het_component": boxed(None), "step_id": "entire"},
        "name": name,
        "partition": job.model,
        "job_state": [job.state],
        "state_reason": job.reason,
        "start_time": boxed(job.start),
        "end_time": boxed(job.end or (job.start and job.start + 60 * job.limit)),
        "time_limit": boxed(job.limit),
        "cpus": boxed(cpus),
        "node_count": boxed(nodes),
        "memory_per_node": boxed(job.gpus * MIB_PER_GPU // nodes),
        "nodes": ",".join(node.name for node, _ in job.held),
        "batch_host": job.held[0][0].name if job.held else "",
        "gres_detail": [_gres(node, slots) for node, slots in job.held] if running else [],
        "job_resources": _resources(job),
        "tres_per_job": f"gres/gpu:{job.gpus}",
        "tres_req_str": tres,
        "tres_alloc_str": tres if job.held else "",
        "command": f"{folder}/run.sbatch",
        "submit_line": f"sbatch {options} {folder}/run.sbatch --config {folder}/config.yaml --seed {job.id}",
        "current_working_directory": folder,
        "stdout_expanded": f"{folder}/slurm-{job.id}.out",
    }
    return _template(dict(sorted((record | others).items())))


def past_job(job: Job) -> Record:
    tres = [{"type": "gres", "name": "gpu", "id": 1001, "count": job.gpus}]
    return {
        "job_id": job.id,
        "user": job.owner,
        "account": job.account,
        "partition": job.model,
        "qos": "normal",
        "nodes": ",".join(node.name for node, _ in job.held) or "None assigned",
        "state": {"current": [job.state]},
        "time": {"submission": job.submitted, "start": job.start, "end": job.end, "limit": boxed(job.limit)},
        "exit_code": _EXIT,
        "tres": {"allocated": tres if job.held else [], "requested": tres},
    }


def node_template(node: Node) -> bytes:
    used = [slot for slot in range(GPUS_PER_NODE) if slot not in node.free]
    return _template(
        {
            **_NODE,
            **_filled(node.name, "name address hostname"),
            "state": ["IDLE" if not used else "MIXED" if node.free else "ALLOCATED"],
            "partitions": [node.model],
            "gres": f"gpu:{node.model}:{GPUS_PER_NODE}",
            "gres_used": _gres(node, used),
            "alloc_cpus": len(used) * CORES_PER_GPU,
            "alloc_memory": len(used) * MIB_PER_GPU,
            "tres_used": f"cpu={len(used) * CORES_PER_GPU},mem={len(used) * MIB_PER_GPU}M",
        }
    )
