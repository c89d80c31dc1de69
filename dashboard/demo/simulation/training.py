"""A job's loss curve, and the log that tells of it."""

import math
from datetime import UTC, datetime

from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulation.sensors import noise
from dashboard.demo.simulation.work import End, Job, Role

SECONDS_A_STEP = 2
LOG_LINES = 400
_LAST_WORDS = {
    End.COMPLETED: "Training finished. Saved the model to /checkpoints/final",
    End.FAILED: 'Traceback (most recent call last):\n  File "/app/train.py", line 212, in <module>\n'
    "    loss.backward()\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.50 GiB.",
    End.OUT_OF_MEMORY: "Killed",
    End.TIMEOUT: "Received SIGTERM, exiting",
}


def total_steps(job: Job) -> int:
    return max(1, job.runtime // SECONDS_A_STEP)


def step_at(job: Job, at: int) -> int:
    return max(0, min(min(job.ended or at, at) - job.ready, job.idle_after) // SECONDS_A_STEP)


def point(job: Job, step: int) -> dict[str, float]:
    """With the names of gpudeck's API."""
    total = total_steps(job)
    done = min(1.0, step / total)
    trend = 0.62 + 1.9 / (1 + 40 * done) ** 0.6
    figures = {
        "step": step,
        "total_steps": total,
        "loss": round(trend * (1 + 0.04 * noise(job.id, step)), 4),
        "learning_rate": 2e-5 * min(done / 0.03, (1 + math.cos(math.pi * done)) / 2),
        "grad_norm": round(0.5 + trend * 0.3 * (1 + 0.3 * noise(step, job.id)), 3),
        "elapsed_seconds": step * SECONDS_A_STEP,
        "remaining_seconds": max(0, total - step) * SECONDS_A_STEP,
    }
    return figures | ({"eval_loss": round(trend + 0.05 + 0.06 * done, 4)} if step % 500 == 0 else {})


def log(job: Job, at: int) -> str:
    def line(when: int, text: str) -> str:
        return f"{datetime.fromtimestamp(when, UTC):%Y-%m-%d %H:%M:%S} INFO {text}\n"

    lines = [line(job.ready, f"Found {job.gpus} x {job.pool.product}")]
    if job.platform is Platform.HUB:
        return "".join([*lines, line(job.ready, f"Jupyter Server is running at /user/{job.person.name}/{job.name}")])
    for step in range(10, step_at(job, at) + 1, 10)[-LOG_LINES:]:
        figures = point(job, step)
        text = f"step {step}/{total_steps(job)} loss={figures['loss']:.4f} lr={figures['learning_rate']:.2e}"
        if job.role is Role.SERVICE:
            text = f"Generation throughput: {900 + 400 * noise(job.id, step):.1f} tokens/s"
        lines.append(line(job.ready + step * SECONDS_A_STEP, text))
    return "".join(lines) + (f"{_LAST_WORDS[job.end]}\n" if job.end in _LAST_WORDS else "")
