"""One GPU's readings over a stretch of time, worked out a job at a time, not a moment at a time."""

from dashboard.demo.simulation.hardware import Pool
from dashboard.demo.simulation.sensors import memory_mib, power, read_card, temperature, use_at, usual_use
from dashboard.demo.simulation.work import Job

Curve = list[float]  # a value for each time
Curves = list[Curve]  # a GPU's are in the order of GpuColumn
Held = list[tuple[Job, int]]  # the GPU's jobs, each with which of the job's GPUs it is


def sampled(pool: Pool, held: Held, times: range) -> tuple[Curves, Curves]:
    """The means and the peaks. One reading at each time stands for both."""
    curves = uses, memories, temperatures, watts = _unheld(pool, times)
    for job, rank in held:
        first, last = (max(0, -(-(at - times.start) // times.step)) for at in (job.ready, job.ended or times.stop))
        ready = job.ready
        read = [use_at(job, rank, at - ready) for at in times[first:last]]
        uses[first:last] = read
        memories[first:last] = [memory_mib(job, rank) / 1024] * len(read)
        temperatures[first:last] = map({use: temperature(use, rank) for use in set(read)}.__getitem__, read)
        watts[first:last] = map({use: power(pool, use) for use in set(read)}.__getitem__, read)
    return curves, curves


def hourly(pool: Pool, held: Held, times: range) -> tuple[Curves, Curves]:
    """The means and the peaks. A job counts in each step for the part of it that it ran."""
    means, peaks = _unheld(pool, times), _unheld(pool, times)
    unheld = [curve[0] for curve in means]
    for job, rank in held:
        end, memory = job.ended or times.stop, memory_mib(job, rank) / 1024
        rests = min(end, job.ready + job.idle_after)
        for since, until, uses in ((job.ready, rests, usual_use(job, rank)), (rests, end, (0, 0))):
            if shares := since < until and _shares(since, until, times):
                usual, most = ((use, memory, temperature(use, rank), power(pool, use)) for use in uses)
                for mean, peak, base, value, top in zip(means, peaks, unheld, usual, most, strict=True):
                    for step, share in shares:
                        mean[step] += (value - base) * share
                        if top > peak[step]:
                            peak[step] = top
    return means, peaks


def _unheld(pool: Pool, times: range) -> Curves:
    return [[value] * len(times) for value in read_card(pool, None, 0, 0)]


def _shares(since: int, until: int, times: range) -> list[tuple[int, float]]:
    """The steps that the time touches, and how much of each."""
    start, end = (
        (max(since, times.start) - times.start) / times.step,
        (min(until, times.stop) - times.start) / times.step,
    )
    return [
        (step, share)
        for step in range(int(start), int(end) + 1)
        if (share := min(end, step + 1) - max(start, step)) > 0
    ]
