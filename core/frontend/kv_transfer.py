"""Reads and writes `kv_transfer_params`, which a router carries from a prefiller to a decoder."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from core.errors import InvalidRequestError
from core.frontend.params import SamplingParams
from core.messages import KVLease, KVTransfer
from core.settings.transfer import KVTransferConfig

_PARAM = "kv_transfer_params"
_Text = Annotated[str, Meta(pattern=r"\A[!-~]{0,255}\Z")]


class _Params(Struct):
    """The keys that Core reads. A router may add others."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_host: _Text | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    remote_request_id: _Text | None = None


def read_params(
    params: SamplingParams, prompt_index: int, config: KVTransferConfig | None
) -> KVTransfer | None:
    """What a prompt asks of the transfer connector. A server without one ignores the field."""
    if not config or (given := (params.extra_args or {}).get(_PARAM)) is None:
        return None
    if prompt_index and isinstance(given, dict):
        further = given.get("further_prompts")
        if isinstance(further, list) and prompt_index <= len(further):
            given = further[prompt_index - 1]
    try:
        asked = msgspec.convert(given, _Params)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(f"{_PARAM} is malformed: {error}.", _PARAM) from None
    for flag, able in (
        ("do_remote_decode", config.prefills),
        ("do_remote_prefill", config.decodes),
    ):
        if getattr(asked, flag) and not able:
            raise InvalidRequestError(
                f"{_PARAM} has {flag}, but this server's kv_role is {config.kv_role}. Check which "
                "servers the router takes for prefill and which for decode.",
                _PARAM,
            )
    lease = _lease(asked) if asked.do_remote_prefill else None
    hold = bool(asked.do_remote_decode)
    return KVTransfer(hold, lease) if hold or lease else None


def _lease(asked: _Params) -> KVLease | None:
    if not asked.remote_host or not asked.remote_port or asked.remote_request_id is None:
        raise InvalidRequestError(
            f"With do_remote_prefill, {_PARAM} needs remote_host, remote_port and "
            "remote_request_id. Copy the prefiller's unchanged, as routers do for NIXL.",
            _PARAM,
        )
    if not asked.remote_request_id:  # the prompt was shorter than a page
        return None
    return KVLease(asked.remote_host, asked.remote_port, asked.remote_request_id)


def write_params(lease: KVLease) -> dict[str, Any]:
    """A prefiller's reply, with the keys of vLLM's."""
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": lease.engine_id,
        "remote_request_id": lease.id,
        "remote_block_ids": lease.pages,
        "remote_num_tokens": lease.tokens,
        "remote_host": lease.host,
        "remote_port": lease.port,
        "tp_size": lease.tp_size,
        "transfer_mode": "pull",
    }
