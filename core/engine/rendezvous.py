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

_TIMEOUT = 7 * 24 * 3600.0
"""Ranks wait for each other almost for ever: the supervisor enforces the real deadlines."""


def open_store(address: str, port: int | None = None) -> Any:
    """Connect to a replica's store or, with no port, serve one.

    The server is handed a bound socket, since torch would listen on every interface.
    """
    store: Any = distributed.TCPStore  # type: ignore[attr-defined]
    timeout = timedelta(seconds=_TIMEOUT)
    if port:
        return store(address, port, timeout=timeout)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port, descriptor = listener.getsockname()[1], listener.detach()
    return store(address, port, None, True, timeout, False, master_listen_fd=descriptor)


class Rendezvous:
    """One rank's connection to its replica's key-value store. A rank alone needs no store."""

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

    @property
    def endpoints(self) -> tuple[tuple[str, int], str]:
        """The store's host and port, and the address at which this rank may listen."""
        return (self._store.host, self._store.port), self._address

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def put(self, key: str, value: object) -> None:
        if self._store:
            self._store.set(key, msgspec.msgpack.encode(value))

    def get(self, key: str, kind: type[T]) -> T:
        """Wait for another rank to `put` the key."""
        return msgspec.msgpack.decode(self._store.get(key), type=kind)

    def gather(
        self, key: str, value: T, *, own_stage: bool = False, timeout: float | None = None
    ) -> list[T]:
        """The value of every rank, or of every rank in this pipeline stage.

        Raises TimeoutError if some have not given theirs within `timeout` seconds.
        """
        if not self._store:
            return [value]
        self.put(f"{key} {self.rank}", value)
        count = self.layout.size // self.layout.stages if own_stage else self.layout.size
        first = self.rank // count * count
        keys = [f"{key} {rank}" for rank in range(first, first + count)]
        if timeout is not None:
            try:
                self._store.wait(keys, timedelta(seconds=timeout))
            except distributed.DistStoreError:
                raise TimeoutError from None
        return [self.get(each, type(value)) for each in keys]

    def connect_groups(self, platform: Platform) -> Groups:
        """This rank's process groups, on the platform's collectives."""
        plain = self.layout.groups(self.rank)
        return Groups(
            self._connect(platform, f"stage {plain.stages.rank}", plain.tensor),
            self._connect(platform, f"pipeline {plain.tensor.rank}", plain.stages),
            self._connect(platform, "experts", plain.attention),
        )

    def host_group(self, platform: Platform) -> Group:
        """The DP ranks as a gloo group, whose collectives hold up no device."""
        group, store = self.layout.groups(self.rank).attention, self._prefixed("hosts")
        backend = Platform.connect(platform, store, group, self._address, _TIMEOUT)
        return replace(group, backend=backend)

    def accept_followers(self, inbound: Any, key: str = "leader") -> list[Channel[Any]]:
        """For a leader: wait for a channel from each rank that it schedules for."""
        if not (count := self.layout.tensor * self.layout.stages - 1):
            return []
        with Listener(self._address, self._secret) as listener:
            self.put(key, (self._address, listener.port))
            callers = dict(listener.accept(inbound) for _ in range(count))
        return [callers[greeting] for greeting in sorted(callers, key=lambda each: each.rank)]

    def connect_to_leader(self, inbound: Any, key: str = "leader") -> Channel[Any]:
        """For a follower: the channel on which its steps arrive, or that of another `key`."""
        address, port = self.get(key, tuple[str, int])
        return Channel(dial(address, port, self._secret, self.rank), inbound)

    def _connect(self, platform: Platform, name: str, group: Group) -> Group:
        if group.size == 1:
            return group
        store = self._prefixed(name)
        backend = platform.connect(store, group, self._address, _TIMEOUT)
        return replace(group, backend=backend, store=store)

    def _prefixed(self, name: str) -> Any:
        return distributed.PrefixStore(name, self._store)  # type: ignore[attr-defined]
