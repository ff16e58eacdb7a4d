"""The value of --kv-transfer-config, for prefill and decode on separate servers."""

import ipaddress
import os
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from core.settings.types import Count, Listed

SIDE_CHANNEL_PORT = 5600
SIDE_CHANNEL_PORTS = 100
"""Each scheduler on a host listens on the first free port of so many."""

_NAME = re.compile(r"(?=.*[a-z])[a-z0-9_]([a-z0-9_.-]{0,252})")
_PEER = re.compile(r"(?:\[(?P<bracketed>[^]]+)]|(?P<plain>[^:]+))(?::(\d{1,5})(?:-(\d{1,5}))?)?")


def _default_port() -> Any:
    """The variable's text is validated as the field's value is."""
    return os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT") or SIDE_CHANNEL_PORT


class AllowedPeer(NamedTuple):
    """One entry of `allowed_peers`: a network or a host name, and a range of ports."""

    hosts: ipaddress.IPv4Network | ipaddress.IPv6Network | str
    ports: range

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _PEER.fullmatch(text.strip().lower())
        host = (match["bracketed"] or match["plain"]) if match else text.strip()
        ports = range(SIDE_CHANNEL_PORT, SIDE_CHANNEL_PORT + SIDE_CHANNEL_PORTS)
        if match and match[3]:
            ports = range(int(match[3]), int(match[4] or match[3]) + 1)
        if not ports or ports[0] < 1 or ports[-1] > 65535:
            raise ValueError(f"has {text!r}, whose ports should rise within 1 to 65535")
        try:
            return cls(ipaddress.ip_network(host, strict=False), ports)
        except ValueError:
            if _NAME.fullmatch(host):
                return cls(host, ports)
        raise ValueError(
            "takes an address, a network or a host name, with or without ports, such as "
            f"10.1.0.0/16, prefill-0:5600-5607 or [fd00::1]:5600, not {text!r}"
        )

    def matches(self, host: str, port: int) -> bool:
        """A name matches only itself, so a name that a request supplies is never looked up."""
        if isinstance(self.hosts, str):
            return port in self.ports and host.lower() == self.hosts
        try:
            return port in self.ports and ipaddress.ip_address(host) in self.hosts
        except ValueError:
            return False

    @property
    def is_loopback(self) -> bool:
        return self.hosts == "localhost" if isinstance(self.hosts, str) else self.hosts.is_loopback


def _peer(text: str) -> str:
    AllowedPeer.parse(text)
    return text


def _host(text: str) -> str:
    try:
        usable = not ipaddress.ip_address(text).is_unspecified
    except ValueError:
        usable = bool(_NAME.fullmatch(text.lower()))
    if not usable:
        raise ValueError(f"should be an address at which decoders reach this server, not {text!r}")
    return text


class NixlOptions(BaseModel):
    """The `kv_connector_extra_config` of `NixlConnector`."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    allowed_peers: Annotated[
        list[Annotated[str, AfterValidator(_peer)]], Listed, Field(max_length=4096)
    ] = []
    """The prefillers that a decoder may connect to."""
    side_channel_host: Annotated[str, AfterValidator(_host)] = Field(
        default_factory=lambda: os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST") or "127.0.0.1"
    )
    side_channel_port: int = Field(
        default_factory=_default_port,
        ge=1,
        le=65535,
    )
    kv_lease_duration: float = Field(default=30, ge=0.1, le=3600)
    """The seconds for which a prefiller holds pages without hearing from a decoder."""
    backends: Annotated[list[str], Listed, Field(min_length=1)] = ["UCX"]
    engine_ttl: float = Field(default=3600, gt=0)
    """The seconds after which a decoder disconnects from a prefiller that it has not used."""
    # Accepted for compatibility. Servers are always checked, and pages go only to a decoder.
    num_threads: int | None = None
    enforce_handshake_compat: bool = True
    bidirectional_kv_xfer: Literal[False] = False


class KVTransferConfig(BaseModel):
    """The value of --kv-transfer-config, with vLLM's keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kv_connector: Literal["NixlConnector"]
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    kv_connector_extra_config: NixlOptions = Field(default_factory=NixlOptions)
    kv_buffer_size: Count = Field(default=64 << 20, le=1 << 36)
    """The host memory into which each rank of a decoder receives pages."""
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    engine_id: str | None = Field(default=None, max_length=128)
    # Accepted for compatibility.
    kv_buffer_device: str | None = None
    kv_port: int | None = None

    @property
    def prefills(self) -> bool:
        return self.kv_role != "kv_consumer"

    @property
    def decodes(self) -> bool:
        return self.kv_role != "kv_producer"

    @property
    def peers(self) -> list[AllowedPeer]:
        return [*map(AllowedPeer.parse, self.kv_connector_extra_config.allowed_peers)]

    @property
    def stays_on_loopback(self) -> bool:
        """Whether the operator named no address beyond this host."""
        host = self.kv_connector_extra_config.side_channel_host
        own = [AllowedPeer.parse(host)] if self.prefills else []
        return all(each.is_loopback for each in own + (self.peers if self.decodes else []))

    @model_validator(mode="after")
    def _check_peers(self) -> Self:
        if self.kv_role == "kv_consumer" and not self.peers:
            raise ValueError(
                "has the role kv_consumer but no prefiller that it may connect to. Add, for "
                'example, "kv_connector_extra_config": {"allowed_peers": ["10.1.0.0/16"]}.'
            )
        return self
