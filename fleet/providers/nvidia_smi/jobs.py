"""A machine's compute processes as jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from fleet.providers.nvidia_smi import processes
from fleet.providers.nvidia_smi.cards import Card
from fleet.providers.nvidia_smi.machines import Machine
from fleet.providers.nvidia_smi.processes import Identity
from fleet.providers.reports import Holding, JobKind, JobReport, JobState


@dataclass(frozen=True)
class Census:
    jobs: list[JobReport]
    hidden: set[str]  # ids of processes that still run, perhaps on a card in error
    known: dict[str, Identity]  # by pid, for the next poll


def census(machine: Machine, known: Mapping[str, Identity]) -> Census:
    survey = machine.survey()
    held: dict[str, list[Card]] = {}
    for card in survey.cards:
        for number in card.processes:
            held.setdefault(str(number), []).append(card)
    unlisted = [pid for pid in known if pid not in held] if survey.faults else []
    pids = [*held, *unlisted]
    seen = processes.identities(machine.probe(processes.SCRIPT, *pids), known) if pids else {}
    hidden = [pid for pid in unlisted if pid in seen and seen[pid]["birth"] == known[pid]["birth"]]
    # A process that exited just now, or a probe that failed, must not turn a known job into another.
    kept = {pid: identity for pid in [*held, *hidden] if (identity := seen.get(pid) or known.get(pid))}
    jobs = [_report(machine.node, pid, cards, kept.get(pid)) for pid, cards in held.items()]
    return Census(jobs, {f"{machine.node}:{pid}" for pid in hidden}, kept)


def _report(node: str, pid: str, cards: Sequence[Card], identity: Identity | None) -> JobReport:
    started = datetime.fromtimestamp(identity["started"], UTC) if identity else None
    holdings = tuple(Holding(node, 1, card.reading.index, card.reading.model or "") for card in cards)
    return JobReport(
        native_id=f"{node}:{pid}",
        attempt=str(identity["started"]) if identity else "",
        kind=JobKind.PROCESS,
        name=cards[0].processes[int(pid)],
        owner=identity["owner"] if identity else "",
        state=JobState.RUNNING,
        gpus=len(holdings),
        gpu_model=", ".join(dict.fromkeys(holding.model for holding in holdings if holding.model)),
        holdings=holdings,
        submitted_at=started,
        started_at=started,
        restarts=0,
    )
