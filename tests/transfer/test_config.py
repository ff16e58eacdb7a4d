"""--kv-transfer-config, its allowed peers, and the checks of `kv_transfer_params`."""

import pytest

from core import SamplingParams
from core.errors import InvalidRequestError, StartupError
from core.frontend.kv_transfer import read_params
from core.settings import EngineSettings
from core_api.protocols.completions import CompletionRequest
from core_api.protocols.responses import ResponsesRequest
from tests.transfer.pairs import HOLD


def config(role="kv_both", **options):
    value = {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": options}
    return EngineSettings.create(kv_transfer_config=value).kv_transfer_config


@pytest.mark.parametrize(
    ("entry", "host", "port", "allowed"),
    [
        ("192.0.2.0/24", "192.0.2.7", 5600, True),
        ("192.0.2.0/24", "192.0.2.7", 5699, True),
        ("192.0.2.0/24", "192.0.2.7", 22, False),
        ("192.0.2.0/24", "192.0.3.7", 5600, False),
        ("192.0.2.0/24", "192.0.2.7.example", 5600, False),
        ("192.0.2.0/24", "0300.0.2.7", 5600, False),
        ("192.0.2.0/24", "::ffff:192.0.2.7", 5600, False),
        ("192.0.2.7:7000-7001", "192.0.2.7", 7001, True),
        ("192.0.2.7:7000", "192.0.2.7", 7001, False),
        ("2001:db8::/64", "2001:db8::1", 5600, True),
        ("[2001:db8::1]:7000", "2001:DB8:0::1", 7000, True),
        (" Prefill-0.example ", "prefill-0.EXAMPLE", 5600, True),
        ("prefill-0.example", "x.prefill-0.example", 5600, False),
        ("127.0.0.1", "localhost", 5600, False),
    ],
)
def test_an_allowed_peer_matches_its_hosts_and_ports_alone(entry, host, port, allowed):
    """This compares text, and opens no socket."""
    (peer,) = config(allowed_peers=entry).peers
    assert peer.matches(host, port) == allowed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"role": "kv_consumer"}, "no prefiller that it may connect to"),
        ({"allowed_peers": ["*"]}, "takes an address, a network or a host name"),
        ({"allowed_peers": ["http://prefill-0:5600"]}, "takes an address"),
        ({"allowed_peers": ["192.0.2.300"]}, "takes an address"),
        ({"allowed_peers": ["prefill-0:70000"]}, "within 1 to 65535"),
        ({"side_channel_host": "0.0.0.0"}, "at which decoders reach this server"),
        ({"kv_lease_duration": 0}, "kv_lease_duration should be greater"),
        ({"alowed_peers": []}, "alowed_peers is not an option here"),
    ],
)
def test_a_mistake_in_the_config_is_named(options, message):
    with pytest.raises(StartupError, match=message):
        config(**options)


def test_another_connector_or_no_prefix_cache_is_refused():
    with pytest.raises(StartupError, match="kv_connector should be 'NixlConnector'"):
        EngineSettings.create(kv_transfer_config='{"kv_connector": "X", "kv_role": "kv_both"}')
    with pytest.raises(StartupError, match="Drop --no-enable-prefix-caching"):
        EngineSettings.create(kv_transfer_config=config(), enable_prefix_caching=False)


def test_only_a_named_address_opens_the_transport_beyond_loopback(monkeypatch):
    assert config(allowed_peers=["127.0.0.0/8", "localhost", "::1"]).stays_on_loopback
    assert not config(allowed_peers=["127.0.0.1", "0.0.0.0/0"]).stays_on_loopback
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "192.0.2.7")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "5557")
    assert config().kv_connector_extra_config.side_channel_port == 5557
    assert not config("kv_producer").stays_on_loopback


@pytest.mark.parametrize(
    ("role", "given", "message"),
    [
        ("kv_both", [], "Expected `object`"),
        ("kv_both", {"do_remote_prefill": True}, "needs remote_host"),
        ("kv_both", {"remote_port": "5600"}, "remote_port"),
        ("kv_both", {"remote_host": "a\nb"}, "remote_host"),
        ("kv_both", {"remote_request_id": "x" * 256}, "remote_request_id"),
        ("kv_producer", {"do_remote_prefill": True}, "kv_role is kv_producer"),
        ("kv_consumer", {"do_remote_decode": True}, "kv_role is kv_consumer"),
    ],
)
def test_bad_params_are_refused_by_a_server_that_transfers_and_ignored_by_others(
    role, given, message
):
    params = SamplingParams(extra_args={"kv_transfer_params": given})
    with pytest.raises(InvalidRequestError, match=message):
        read_params(params, 0, config(role, allowed_peers="127.0.0.1"))
    assert read_params(params, 0, None) is None


def test_a_prefill_request_leaves_the_answer_to_the_decoder():
    body = {"prompt": "a", "min_tokens": 5, "echo": True, "prompt_logprobs": 1}
    for transfer, expected in ((HOLD, (0, False, None)), ({}, (5, True, 1))):
        request = CompletionRequest.model_validate(body | {"kv_transfer_params": transfer})
        assert (request.min_tokens, request.echo, request.prompt_logprobs) == expected
    assert not ResponsesRequest.model_validate({"input": "a", "kv_transfer_params": HOLD}).store
    with pytest.raises(ValueError, match="drop stream"):
        CompletionRequest.model_validate(body | {"kv_transfer_params": HOLD, "stream": True})
