"""Learns a pool's waits from its history, and forecasts them."""

from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from jobs.queue.forecast.calibration import Calibration, stretched
from jobs.queue.forecast.examples import Moment, collect
from jobs.queue.forecast.features import MINUTE, Description, describe
from jobs.queue.forecast.quantiles import Quantiles
from jobs.queue.forecast.state import Floats, Jobs, Log, State

FORMAT = 1  # raise it when the features or the trees change, and stored models are trained again
ENOUGH_STARTS = 200
ENOUGH_EXAMPLES = 50  # one array has many starts, and teaches little
PROMPT = MINUTE  # the wait of a job that fits and has nothing ahead of it


class Forecast(NamedTuple):
    """Seconds from now. NaN for a job that the pool will never have room for."""

    p50: Floats
    p90: Floats


class Model(msgspec.Struct, frozen=True):
    trained_at: float
    quantiles: Quantiles
    calibration: Calibration
    stretch: float
    format: int = FORMAT

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self | None:
        """None for what another release stored."""
        try:
            model = msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError:
            return None
        return model if model.format == FORMAT else None


def train(log: Log, now: float, previous: Model | None = None, seen: dict[float, Moment] | None = None) -> Model | None:
    """On what was known before `now`, or None if that is too little. For `seen`, see `collect`."""
    if np.count_nonzero((log.jobs.start < now) & (log.jobs.start >= log.jobs.eligible)) < ENOUGH_STARTS:
        return None
    examples = collect(log, now, seen)
    if len(examples.table) < ENOUGH_EXAMPLES:
        return None
    calibration = Calibration()
    if previous:
        unseen = examples.where(examples.is_new & (examples.moments >= previous.trained_at))
        made = previous.quantiles.predict(unseen.table)
        calibration = previous.calibration.updated(*made, unseen.waits, unseen.horizons, unseen.jobs)
    return Model(float(now), Quantiles.learn(examples), calibration, calibration.stretch())


def predict(model: Model, state: State) -> Forecast:
    """For each of the waiting jobs."""
    description = describe(state, state.waiting, np.arange(len(state.waiting)), state.not_before)
    if state.obstructed is not None:
        description.is_next[state.obstructed] = False
    estimates = None if state.estimate is None else np.maximum(state.estimate - state.now, 0)
    return _if_possible(forecast(model, description, estimates), state.waiting.size <= state.capacity)


def plan(state: State) -> Forecast:
    """For a pool with no history of its own: as its owners' jobs usually run, and if all run to their limits."""
    description = describe(state, state.waiting, np.arange(len(state.waiting)), state.not_before)
    p50, p90 = description.by_habits, description.by_limits
    if state.estimate is not None:
        p50, p90 = _towards(np.maximum(state.estimate - state.now, 0), p90, p50, p90)
    return _if_possible(Forecast(p50, np.maximum(p90, p50)), state.waiting.size <= state.capacity)


def predict_new(model: Model, state: State, requests: Jobs) -> Forecast:
    """For each request, as if it alone joined the end of the queue now."""
    description = describe(state, requests, np.full(len(requests), len(state.waiting)))
    return _if_possible(forecast(model, description), requests.size <= state.capacity)


def forecast(model: Model, description: Description, estimates: Floats | None = None) -> Forecast:
    """What history says, corrected by what it does not record: reservations and the scheduler's estimates."""
    medians, bounds = model.quantiles.predict(description.table)
    p50, p90 = MINUTE * np.expm1([medians, stretched(medians, bounds, model.stretch)])
    p50 = np.where(description.is_next, np.minimum(p50, PROMPT), p50)
    # All the jobs that a reservation keeps back are let go together, and the plan knows which of them go first.
    kept_back = description.earliest > 0
    p50 = np.where(kept_back, np.maximum(p50, description.by_habits), p50)
    p90 = np.where(kept_back, np.maximum(p90, description.by_limits), p90)
    if estimates is not None:
        p50, p90 = _towards(estimates, description.by_limits, p50, p90)
    p50 = np.maximum(p50, description.earliest)
    return Forecast(p50, np.maximum(p90, p50))


def _towards(estimates: Floats, plans: Floats, p50: Floats, p90: Floats) -> tuple[Floats, Floats]:
    """A scheduler plans by time limits, as we do, but also knows of nodes, memory and licences.

    So what it adds is the difference between its plan and ours. A forecast moves by that, and never past the estimate.
    """
    known = np.isfinite(estimates) & np.isfinite(plans)
    estimates, plans = np.where(known, estimates, 0), np.where(known, plans, 0)
    delay, share = np.maximum(estimates - plans, 0), np.minimum((estimates + MINUTE) / (plans + MINUTE), 1)
    # Jobs end before their limits, so the median takes half of a delay. Plans slip, so the bound takes less of a gain.
    return (
        np.clip(p50 * share + delay / 2, np.minimum(p50, estimates), np.maximum(p50, estimates)),
        np.clip(p90 * np.sqrt(share) + delay, np.minimum(p90, estimates), np.maximum(p90, estimates)),
    )


def _if_possible(forecast: Forecast, fits: NDArray[np.bool_]) -> Forecast:
    possible = fits & np.isfinite(forecast.p90)
    return Forecast(np.where(possible, forecast.p50, np.nan), np.where(possible, forecast.p90, np.nan))
