"""Learns a pool's waits from its history, and forecasts them."""

from typing import NamedTuple, Self

import msgspec
import numpy as np

from jobs.queue.forecast.simulation import Profile
from jobs.queue.forecast.state import Floats, Jobs, Log, State

FORMAT = 0
ENOUGH_STARTS = 200
MAX_LOG = 20_000


class Forecast(NamedTuple):
    """Seconds from now."""

    p50: Floats
    p90: Floats


class Model(msgspec.Struct, frozen=True):
    trained_at: float
    starts: int
    p50: float
    p90: float
    format: int = FORMAT

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self | None:
        try:
            model = msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError:
            return None
        return model if model.format == FORMAT else None


def train(log: Log, now: float, previous: Model | None = None) -> Model | None:
    waits = (log.jobs.start - log.jobs.eligible)[log.jobs.start < now]
    waits = waits[waits >= 0]
    if len(waits) < ENOUGH_STARTS:
        return None
    return Model(now, len(waits), *np.quantile(waits, [0.5, 0.9]).tolist())


def predict(model: Model, state: State) -> Forecast:
    forecast = predict_new(model, state, state.waiting)
    floor = 0 if state.not_before is None else state.not_before - state.now
    return Forecast(np.fmax(forecast.p50, floor), np.fmax(forecast.p90, floor))


def predict_new(model: Model, state: State, requests: Jobs) -> Forecast:
    ends = np.nan_to_num(state.running.start + state.running.limit - state.now, nan=86400)
    blocks = [(start - state.now, end - state.now, size) for start, end, size in state.blocks]
    profile = Profile.of(state.capacity, state.running.size, ends, blocks, steps=64)
    planned = profile.first_gaps(requests.size, np.nan_to_num(requests.limit, nan=86400))
    planned[np.isinf(planned)] = np.nan
    return Forecast(np.maximum(planned, model.p50), np.maximum(planned, model.p90))
