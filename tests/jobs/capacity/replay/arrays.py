"""Short ways to write a workload and a fleet."""

import numpy as np

from jobs.capacity.replay.workload import Fleet, Supply, Workload

USUAL = {"size": 1, "limit": np.inf, "run": 0, "leaves": np.inf, "real_wait": 0, "quota_wait": 0}


def workload(came, **columns):
    """Each column is a sequence, or one value for all."""
    kinds = dict.fromkeys(USUAL, float) | {"running": bool, "user": np.intp, "request": np.intp}
    given = {name: np.asarray((USUAL | columns).get(name, 0), kind) for name, kind in kinds.items()}
    return Workload(np.asarray(came, float), **{name: np.broadcast_to(it, len(came)) for name, it in given.items()})


def pool(gpus, *steps):
    """Each step is a time, the GPUs that are usable from then on, and those that are out by plan."""
    times, usable, planned = np.array([(0, gpus, 0), *steps], float).T
    return Supply(times, np.full(len(times), float(gpus)), usable, planned)


def fleet(gpus, *steps):
    return Fleet([pool(gpus, *steps)], [(0,)])
