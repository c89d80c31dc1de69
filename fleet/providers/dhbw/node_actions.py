"""Taking a GPU node out and putting it back; blocking and unblocking an inference machine."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from fleet.providers.base import Ability, Evidence, Order, Param, Plan
from fleet.providers.dhbw import wire
from fleet.providers.dhbw.api import DhbwApi, refusal
from fleet.providers.dhbw.nodes import FLEET, has_lapsed, read_node
from fleet.providers.json_api import segment
from fleet.providers.reports import NodeReport


def abilities(node: NodeReport, facts: Mapping[str, Any]) -> dict[str, Ability]:
    if "serial" in node.ref:
        blocked = node.ref["blocked"]
        return {
            "drain": Ability(
                "It is blocked already." if blocked else "",
                "The machine is cut off from the service and gets no inference requests until it is unblocked.",
                "Block",
            ),
            "resume": Ability(
                "" if blocked else "It is not blocked.", "The machine can get requests again.", "Unblock"
            ),
        }
    if node.ref.get("assignment"):
        what = "The node leaves its pool and gets no new servers or jobs. Running work stays."
        return {
            "drain": Ability(consequence=what, label="Take out"),
            "resume": Ability("It is in a pool already.", label="Put back"),
        }
    return {"drain": Ability("It is in no pool.", label="Take out"), "resume": _put_back_ability(node, facts)}


def _put_back_ability(node: NodeReport, facts: Mapping[str, Any]) -> Ability:
    choices = tuple(
        (f"{pool}/{tier}", f"{name}, {tier}") for pool, name, _ in facts.get("pools", ()) for tier in facts["tiers"]
    )
    note = facts.get("assignments", {}).get(node.name)
    if note and not has_lapsed(msgspec.convert(note["assignment"], wire.Assignment)):
        what = "The node gets new work again, in the pool and tier that it had unless you choose others."
        hint = "Leave this empty for those that it had, last seen as {pool}, {tier}.".format(**note["assignment"])
        param = Param("assignment", "choice", "Pool and tier", hint, required=False, choices=choices)
        return Ability(consequence=what, label="Put back", params=(param,))
    if not choices:
        return Ability("The platform lists no pool to put it in.", label="Put back")
    hint = "The time for which it was available is over." if note else "Which it had is not known."
    hint += f" The platform suggests the tier {node.ref['suggested_tier']}." if node.ref.get("suggested_tier") else ""
    return Ability(
        consequence="The node gets new work, in the pool and tier that you choose and with no end date.",
        label="Put back",
        params=(Param("assignment", "choice", "Pool and tier", hint, choices=choices),),
    )


def plan(api: DhbwApi, order: Order, node: NodeReport) -> Plan:
    def call(method: str, path: str, body: Any = None) -> str:
        api.call(method, path, json=body)
        return "Accepted."

    if "serial" in node.ref:
        route = f"/v1/fleet/{segment(node.ref['serial'])}/{'block' if order.verb == 'drain' else 'unblock'}"
        return Plan(lambda: call("POST", route))
    path = f"{FLEET}/nodes/{segment(node.name)}"
    if order.verb == "drain":
        saved = {"assignment": node.ref["assignment"], "at": time.time()}
        return Plan(lambda: call("PUT", path, {"pool": "", "tier": ""}), saved)
    wanted = msgspec.to_builtins(_wanted(order, _last_assignment(api.facts, order, node.name)))
    return Plan(lambda: call("PUT", path, wanted), {"put_in": wanted})


def _last_assignment(facts: Mapping[str, Any], order: Order, name: str) -> wire.Assignment | None:
    """What Take out saved, unless a poll has seen the node in a pool since."""
    notes = [note for note in (order.previous, facts.get("assignments", {}).get(name)) if note and "assignment" in note]
    return msgspec.convert(max(notes, key=lambda note: note["at"])["assignment"], wire.Assignment) if notes else None


def _wanted(order: Order, last: wire.Assignment | None) -> wire.Assignment:
    if chosen := order.params.get("assignment"):
        pool, _, tier = chosen.rpartition("/")
        if last is None or has_lapsed(last):
            return wire.Assignment(pool, tier)
        # The end date is the node's own, wherever it goes. Its model was chosen for the tier.
        return msgspec.structs.replace(
            last, pool=pool, tier=tier, gap_model=last.gap_model if tier == last.tier else ""
        )
    if last is None:
        raise refusal("Which pool and tier the node had is not known: choose them.")
    if has_lapsed(last):
        raise refusal("The time for which the node was available is over. To use it even so, choose a pool and tier.")
    return last


def check(api: DhbwApi, order: Order, name: str) -> Evidence:
    last = _last_assignment(api.facts, order, name)  # before the read, which notes the new one
    node = read_node(api, name)
    if node is None:
        return Evidence(None, "The platform no longer lists it.")
    draining = order.verb == "drain"
    if "serial" in node.ref:
        words = "The machine is blocked." if node.ref["blocked"] else "The machine is not blocked."
        return Evidence(node.ref["blocked"] == draining or None, words, nodes=[node])
    assignment = node.ref["assignment"]
    if assignment is None:
        return Evidence(draining or None, "The node is in no pool.", nodes=[node])
    wanted = order.params.get("assignment") or (last and f"{last.pool}/{last.tier}")
    done = not draining and wanted == "{pool}/{tier}".format(**assignment)
    return Evidence(done or None, "The node is in the pool {pool}, tier {tier}.".format(**assignment), nodes=[node])
