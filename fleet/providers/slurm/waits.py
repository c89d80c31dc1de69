"""Tying a waiting job to the limit that holds it back.

Slurm names only the kind of limit. The quotas feed works out which one it is, and leaves that in the facts under a
signature of the request, so that the jobs feed need not read accounting.
"""

import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from fleet.providers.slurm import wire

MAX_SIGNATURES = 500  # every page loads the facts

_GPU_LIMIT = re.compile(r"(Assoc|QOS|)((?:Grp|Max)GRES\w*)")


def limit_named(job: wire.Job) -> tuple[bool, str] | None:
    """Whether the limit is an association's, and the `reason` of its measure."""
    found = _GPU_LIMIT.fullmatch(job.state_reason or "")
    return (found[1] == "Assoc", found[2]) if found and wire.words(job.job_state)[:1] == ["PENDING"] else None


def signature(job: wire.Job) -> str:
    request = (job.state_reason, job.user_name, job.account, job.partition, job.qos, job.tres_req_str)
    return blake2b(repr((*request, wire.number(job.time_limit))).encode(), digest_size=6).hexdigest()


def waits_on(facts: Mapping[str, Any], job: wire.Job) -> str:
    return str(facts.get("waits", {}).get(signature(job), "")) if limit_named(job) else ""
