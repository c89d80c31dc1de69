"""Which cluster or account an adapter talks to. The admin's name for a provider has no part in this."""

import hashlib
import json
from collections.abc import Iterable, Mapping

import httpx
import msgspec


def digest(*parts: object) -> str:
    """An address or a mark as it is stored. The parts can include a token."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def normal_url(text: str) -> str:
    """Without the case of its host, a default port, or a final dot or slash, and with `localhost` as its address."""
    url = httpx.URL(text)
    port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    host = url.raw_host.decode().lower().removesuffix(".")
    return f"{'127.0.0.1' if host == 'localhost' else host}:{port}{url.path.rstrip('/')}"


class ClusterIdentity(msgspec.Struct, frozen=True):
    """Two of one kind are the same cluster if they share an address or a mark, and differ in no trait."""

    addresses: list[str] = []  # from the settings alone
    marks: list[str] = []  # learned, and of no other cluster, such as a node's UID. They may come and go
    traits: dict[str, str] = {}  # learned, and lasting, but another cluster may have the same, such as its name

    @classmethod
    def of(
        cls, addresses: Iterable[object], marks: Iterable[object] = (), traits: Mapping[str, object] | None = None
    ) -> "ClusterIdentity":
        """From any JSON values. An empty mark or trait is not known yet."""
        return cls(
            sorted(set(map(digest, addresses))),
            sorted({digest(mark) for mark in marks if mark}),
            {name: digest(value) for name, value in (traits or {}).items() if value},
        )

    def contradicts(self, other: "ClusterIdentity") -> bool:
        return any(other.traits.get(name, value) != value for name, value in self.traits.items())

    def shares_address(self, other: "ClusterIdentity") -> bool:
        return not set(self.addresses).isdisjoint(other.addresses)

    def matches(self, other: "ClusterIdentity") -> bool:
        shared = self.shares_address(other) or not set(self.marks).isdisjoint(other.marks)
        return shared and not self.contradicts(other)

    def resembles(self, other: "ClusterIdentity") -> bool:
        """Enough to ask an admin about."""
        return self.shares_address(other) or (bool(self.traits) and self.traits == other.traits)

    def updated(self, newer: "ClusterIdentity") -> "ClusterIdentity":
        """A provider's feeds learn in parallel, so one may lack what another has found."""
        return ClusterIdentity(newer.addresses, newer.marks or self.marks, self.traits | newer.traits)
