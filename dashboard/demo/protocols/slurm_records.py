"""Jobs and nodes in the shapes of slurmrestd v0.0.45."""

from typing import Any

from dashboard.demo.simulation.hardware import CPUS_PER_GPU, MEMORY_MIB_PER_GPU, Node
from dashboard.demo.simulation.work import End, Job

Record = dict[str, Any]


def boxed(number: float | None) -> Record:
    return {"set": number is not None, "infinite": False, "number": number or 0}


# A real record has some 130 more fields, most of them unset, and is about 8 kB.
_UNREAD = {f"unread_field_{number:03}": boxed(None) for number in range(118)}


def gpu_tres(count: int | None) -> list[Record]:
    return [] if count is None else [{"type": "gres", "name": "gpu", "id": 1001, "count": count}]


def _gres(node: Node, indices: list[int]) -> str:
    return f"gpu:{node.pool.name}:{len(indices)}(IDX:{','.join(map(str, indices)) or 'N/A'})"


def _exit(job: Job) -> Record:
    if job.end is End.FAILED:
        return {"status": ["ERROR"], "return_code": boxed(1)}
    return {"status": ["SUCCESS"], "return_code": boxed(0)}


def live_job(job: Job, *, bulky: bool) -> Record:
    held = job.by_node
    cpus, memory = job.gpus * CPUS_PER_GPU // 2, job.gpus * MEMORY_MIB_PER_GPU // 2048
    nodes = -(-job.gpus // job.pool.per_node)
    tres = f"cpu={cpus},mem={memory}G,node={nodes},gres/gpu={job.gpus},gres/gpu:{job.pool.name}={job.gpus}"
    return {
        "job_id": job.id,
        "name": job.name,
        "user_name": job.person.name,
        "account": job.person.project,
        "cluster": job.platform.value,
        "partition": job.pool.partition,
        "qos": "normal",
        "job_state": [job.end.value if job.end else "RUNNING" if job.started else "PENDING"],
        "state_reason": "None" if job.ended else job.waits_for,
        "nodes": ",".join(node.name for node in held),
        "node_count": boxed(nodes),
        "cpus": boxed(cpus),
        "gres_detail": [] if job.ended else [_gres(node, indices) for node, indices in held.items()],
        "tres_req_str": tres,
        "tres_alloc_str": tres if job.started else "",
        "submit_time": boxed(job.submitted),
        "start_time": boxed(job.started or job.ended),
        "end_time": boxed(job.ended or (job.started and job.deadline)),
        "time_limit": boxed(job.limit),
        "exit_code": _exit(job),
        "restart_cnt": job.restarts,
        "batch_flag": True,
        "requeue": True,
        **(_UNREAD if bulky else {}),
    }


def past_job(job: Job, *, bulky: bool) -> Record:
    tres = [*gpu_tres(job.gpus), {"type": "gres", "name": f"gpu:{job.pool.name}", "id": 1002, "count": job.gpus}]
    return {
        "job_id": job.id,
        "name": job.name,
        "user": job.person.name,
        "account": job.person.project,
        "partition": job.pool.partition,
        "qos": "normal",
        "nodes": ",".join(node.name for node in job.by_node) or "None assigned",
        "state": {"current": [job.end]},
        "time": {"submission": job.submitted, "start": job.started, "end": job.ended, "limit": boxed(job.limit)},
        "exit_code": _exit(job),
        "restart_cnt": job.restarts,
        "tres": {"allocated": tres if job.started else [], "requested": tres},
        **(_UNREAD if bulky else {}),
    }


def node_record(node: Node) -> Record:
    used = len(node.holders)
    return {
        "name": node.name,
        "state": ["MIXED" if used else "IDLE", *(["DRAIN"] if node.drained_at else [])],
        "reason": node.reason,
        "reason_set_by_user": node.drained_by,
        "reason_changed_at": boxed(node.drained_at),
        "partitions": [node.pool.partition],
        "gres": f"gpu:{node.pool.name}:{node.size}",
        "gres_used": _gres(node, sorted(node.holders)),
        "cpus": node.size * CPUS_PER_GPU,
        "alloc_cpus": used * CPUS_PER_GPU // 2,
        "real_memory": node.size * MEMORY_MIB_PER_GPU,
        "alloc_memory": used * MEMORY_MIB_PER_GPU // 2,
    }
