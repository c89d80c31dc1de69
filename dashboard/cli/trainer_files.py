"""Reading what trainers write: Hugging Face's trainer_state.json and LLaMA-Factory's trainer_log.jsonl."""

import json
import re
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 2**20

Point = dict[str, Any]

# Ours, and the trainers' names for it in order of preference.
_FIGURES = {
    "epoch": ("epoch",),
    "loss": ("loss",),
    "eval_loss": ("eval_loss",),
    "learning_rate": ("learning_rate", "lr"),
    "accuracy": ("accuracy", "eval_accuracy", "rewards/accuracies", "mean_token_accuracy"),
    "reward": ("reward",),
    "grad_norm": ("grad_norm",),
}
_DURATION = re.compile(r"(?:(\d{1,5}) days?, )?(\d{1,6}):(\d\d):(\d\d)(?:\.\d+)?")


class Unreadable(Exception):
    pass


def read_points(path: Path) -> tuple[list[Point], list[str]]:
    """The file's points, and a word on each thing that was skipped."""
    if path.stat().st_size > MAX_BYTES:
        raise Unreadable(f"it is larger than {MAX_BYTES >> 20} MiB")
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if not text.strip():
        raise Unreadable("it is empty")
    whole = _parsed(text)
    if isinstance(whole, dict) and isinstance(whole.get("log_history"), list):
        return _from_state(whole), []
    points: list[Point] = []
    skipped = []
    lines = text.splitlines()
    for number, line in enumerate(lines, start=1):
        if point := _point(_parsed(line)):
            while points and points[-1]["step"] > point["step"]:  # the run went back to a checkpoint
                points.pop()
            points.append(point)
        elif line.strip() and (number < len(lines) or text[-1] in "\r\n"):  # the last may be half written
            skipped.append(f"line {number} is not JSON with a step")
    if not points:
        raise Unreadable("it is neither a whole trainer_state.json nor a trainer_log.jsonl with steps in it")
    return points, skipped


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _from_state(state: dict[str, Any]) -> list[Point]:
    end = {"step": state.get("global_step"), "total_steps": state.get("max_steps")}
    return [point for entry in (*state["log_history"], end) if (point := _point(entry))]


def _point(entry: Any) -> Point | None:
    if not isinstance(entry, dict) or (step := _count(entry.get("current_steps", entry.get("step")))) is None:
        return None
    point: Point = {"step": step, "total_steps": _count(entry.get("total_steps")) or None}
    for name, keys in _FIGURES.items():
        point[name] = next((value for key in keys if (value := _number(entry.get(key))) is not None), None)
    for name in ("elapsed", "remaining"):
        point[f"{name}_seconds"] = _seconds(entry.get(f"{name}_time"))
    return {name: value for name, value in point.items() if value is not None}


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if isinstance(number, float) and 0 <= number <= 10**15 else None


def _number(value: Any) -> float | str | None:
    """NaN and infinity become "NaN", which JSON can carry."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number - number == 0 else "NaN"


def _seconds(value: Any) -> int | None:
    if not (found := _DURATION.fullmatch(" ".join(str(value).split()))):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
