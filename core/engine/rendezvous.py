"""How the ranks of a replica find each other, and agree before they serve."""

import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
from torch import distributed

from core.ipc.channels import Channel, Listener, dial
from core.parallel.group import Group
from core.parallel.layout import Groups, ParallelLayout
from core.platforms import Platform

T = TypeVar("T")

PATIENCE = 7 * 24 * 3600.0
"""Ranks wait for each other without end. The supervisor sees them all, and keeps the deadlines."""


def open_store(address: str, port: int | None = None) -> Any:
    """With no port, serve one. Left to itself, torch would listen on every interface."""
    store: Any = distributed.TCPStore  # type: ignore[attr-defined]
    timeout = timedelta(seconds=PATIENCE)
    if port:
        return store(address, port, timeout=timeout)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port, descriptor = listener.getsockname()[1], listener.detach()
    return store(address, port, None, True, timeout, False, master_listen_fd=descriptor)


class Rendezvous:
    """A rank's part in it. With a layout of one rank there is no store, and all is agreed."""

    def __init__(
        self,
        layout: ParallelLayout,
        rank: int = 0,
        store: Any = None,
        address: str = "",
        secret: str = "",
    ) -> None:
        self.layout, self.rank = layout, rank
        self._store, self._address, self._secret = store, address, secret

    def tell(self, topic: str, value: object) -> None:
        if self._store:
            self._store.set(topic, msgspec.msgpack.encode(value))

    def hear(self, topic: str, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self._store.get(topic), type=kind)

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value."""
        if not self._store:
            return [value]
        self.tell(f"{topic} {self.rank}", value)
        return [self.hear(f"{topic} {rank}", type(value)) for rank in range(self.layout.size)]

    def groups(self, platform: Platform) -> Groups:
        plain = self.layout.groups(self.rank)
        return Groups(
            self._connect(platform, f"stage {plain.stages.rank}", plain.tensor),
            self._connect(platform, f"pipeline {plain.tensor.rank}", plain.stages),
            self._connect(platform, "experts", plain.attention),
        )

    def hosts(self, platform: Platform) -> Group:
        """The lanes, over the hosts' own network, which holds up no device."""
        group, store = self.layout.groups(self.rank).attention, self._prefixed("hosts")
        backend = Platform.connect(platform, store, group, self._address, PATIENCE)
        return replace(group, backend=backend)

    def followers(self, inbound: Any) -> list[Channel[Any]]:
        """For a leader: a channel to each rank that it plans for."""
        if not (count := self.layout.tensor * self.layout.stages - 1):
            return []
        with Listener(self._address, self._secret) as listener:
            self.tell("leader", (self._address, listener.port))
            callers = dict(listener.accept(inbound) for _ in range(count))
        return [callers[greeting] for greeting in sorted(callers, key=lambda each: each.rank)]

    def leader(self, inbound: Any) -> Channel[Any]:
        address, port = self.hear("leader", tuple[str, int])
        return Channel(dial(address, port, self._secret, self.rank), inbound)

    def _connect(self, platform: Platform, name: str, group: Group) -> Group:
        if group.size == 1:
            return group
        backend = platform.connect(self._prefixed(name), group, self._address, PATIENCE)
        return replace(group, backend=backend)

    def _prefixed(self, name: str) -> Any:
        return distributed.PrefixStore(name, self._store)  # type: ignore[attr-defined]
