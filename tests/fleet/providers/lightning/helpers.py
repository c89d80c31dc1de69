from tests.standins.lightning import error

READINGS = ("util_pct", "mem_used_mib", "mem_total_mib", "temp_c", "power_w")


def node_states(api):
    return {node["name"]: (node["state"], node["gpus_allocated"], node["gpus_free"]) for node in api.items("nodes")}


def readings(api, node="gpu-node-1"):
    return [tuple(gpu[name] for name in READINGS) for gpu in api.items(f"gpus?node={node}")]


def pick(job, *names):
    return tuple(job[name] for name in names)


def refuse(cloud, path, status):
    cloud.fault = lambda request: error(status, "no") if request.path.startswith(path) else None
