"""Leases, allowed peers, and transfers that fail. Every socket here is one that the test opened."""

import itertools
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from core import SamplingParams
from core.connectors.nixl import leases
from core.connectors.nixl.reader import PageReader
from core.connectors.nixl.side_channel import VERSION, Claim, Offer, Refusal, Renew
from core.ipc.channels import Channel
from tests.support import checkpoints
from tests.support.checkpoints import random_tokens
from tests.support.oracle import tiny
from tests.support.processes import wait_for
from tests.transfer.pairs import (
    bits,
    decode,
    decoder_config,
    free_port,
    prefill,
    prefiller_config,
    stats,
    wait_until_free,
)

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=1)
SEEDS = itertools.count(1000)


def new_prompt():
    return random_tokens(70, seed=next(SEEDS))


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return tiny(tiny_llama)


@pytest.fixture
def start(tiny_llama):
    with ExitStack() as stack:

        def start(config, model=tiny_llama, **settings):
            return stack.enter_context(tiny(model, kv_transfer_config=config, **settings))

        yield start


@pytest.fixture(scope="module")
def pair(tiny_llama):
    port = free_port()
    with (
        tiny(tiny_llama, kv_transfer_config=prefiller_config(port)) as prefiller,
        tiny(tiny_llama, kv_transfer_config=decoder_config(port)) as decoder,
    ):
        yield prefiller, decoder


@pytest.fixture
def recomputes(reference, caplog):
    """Checks that a decoder answers rightly without the transfer, and says why."""

    def check(decoder, prompt, transfer, reason):
        before = stats(decoder)["transfer_failures_total"]
        outputs = decode(decoder, [prompt], PARAMS, [transfer])
        assert bits(outputs) == bits(reference.generate(prompt, PARAMS))
        assert outputs[0].num_cached_tokens == 0
        assert stats(decoder)["transfer_failures_total"] == before + 1
        assert stats(decoder)["held"] == 0
        assert reason in caplog.text
        caplog.clear()

    return check


def pointing_at(listener):
    host, port = listener.getsockname()
    return {
        "do_remote_prefill": True,
        "remote_host": host,
        "remote_port": port,
        "remote_request_id": "x",
    }


def claim(transfer, version=VERSION):
    """Play a decoder. Returns the channel, and the prefiller's reply."""
    connection = socket.create_connection((transfer["remote_host"], transfer["remote_port"]))
    channel = Channel(connection, Offer | Refusal)
    channel.send(Claim(version, transfer["remote_request_id"]))
    return channel, channel.receive(60)


def test_a_prefiller_that_was_given_no_address_listens_on_loopback_alone(start, monkeypatch):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    monkeypatch.delenv("UCX_NET_DEVICES")
    before, port = listening(), free_port()
    start(prefiller_config(port))
    opened = listening() - before
    assert {each.port for each in opened} > {port}  # UCX's and the side channel's
    assert {each.ip for each in opened} == {"127.0.0.1"}


def test_a_decoder_connects_to_an_allowed_peer_and_to_no_other(start, recomputes):
    with (
        socket.create_server(("127.0.0.1", 0)) as allowed,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        decoder = start(decoder_config(allowed.getsockname()[1], kv_lease_duration=0.2))
        for transfer in (pointing_at(other), pointing_at(allowed) | {"remote_host": "localhost"}):
            recomputes(decoder, new_prompt(), transfer, "not among the allowed_peers")
        for listener in (allowed, other):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
        recomputes(decoder, new_prompt(), pointing_at(allowed), "did not answer within 0.2 s")
        allowed.accept()[0].close()


def test_a_peer_that_is_gone_or_is_no_prefiller_costs_only_the_transfer(start, recomputes):
    def answer(reply):
        with listener.accept()[0] as connection:
            connection.recv(1024)
            connection.sendall(reply)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        decoder = start(decoder_config(listener.getsockname()[1]))
        recomputes(decoder, new_prompt(), pointing_at(listener), "Connection refused")
        listener.listen()
        for reply, reason in (
            (b"", "it has stopped"),
            (b"HTTP/1.1 400\r\n\r\n", "no side channel"),
        ):
            threading.Thread(target=answer, args=[reply], daemon=True).start()
            recomputes(decoder, new_prompt(), pointing_at(listener), reason)


def test_pages_are_held_until_they_are_read_and_a_lease_serves_once(pair, recomputes):
    (prefiller, decoder), prompt = pair, new_prompt()
    (transfer,) = prefill(prefiller, [prompt], PARAMS)
    assert (stats(prefiller)["held"], stats(prefiller)["transfer_leases"]) == (4, 1)
    assert decode(decoder, [prompt], PARAMS, [transfer])[0].num_cached_tokens == 64
    wait_until_free(prefiller)
    recomputes(decoder, new_prompt(), transfer, "was claimed before")


def test_a_decoder_reads_only_the_pages_that_it_lacks_and_returns_a_lease_it_does_not_need(pair):
    (prefiller, decoder), prompt = pair, new_prompt()
    expired = stats(prefiller)["transfer_expired_leases_total"]

    def received(prompt, params=PARAMS):
        before = stats(decoder)
        decode(decoder, [prompt], params, prefill(prefiller, [prompt], params))
        wait_until_free(prefiller)
        assert stats(decoder)["transfer_failures_total"] == before["transfer_failures_total"]
        return (
            stats(decoder)["transfer_received_bytes_total"]
            - before["transfer_received_bytes_total"]
        )

    four_pages = received(prompt)
    assert received(prompt + random_tokens(16)) == four_pages / 4 > 0
    assert received(prompt) == 0
    assert received(new_prompt(), PARAMS.model_copy(update={"prompt_logprobs": 0})) == 0
    assert stats(prefiller)["transfer_expired_leases_total"] == expired


def test_every_choice_of_a_prompt_starts_from_the_pages_that_one_of_them_read(pair, monkeypatch):
    (prefiller, decoder), prompt, hits = pair, new_prompt(), []
    admit = decoder._engine.scheduler._admit

    def record(request, match, step):
        if admitted := admit(request, match, step):
            hits.append(match.hit_pages)
        return admitted

    monkeypatch.setattr(decoder._engine.scheduler, "_admit", record)
    params = PARAMS.model_copy(update={"n": 3, "temperature": 1})
    decode(decoder, [prompt], params, prefill(prefiller, [prompt], params))
    assert hits == [4, 4, 4]
    wait_until_free(prefiller)


def test_pages_of_another_prompt_or_salt_are_never_used(pair, recomputes):
    (prefiller, decoder), prompt = pair, new_prompt()
    for other in (new_prompt(), {"prompt_token_ids": prompt, "cache_salt": "theirs"}):
        (transfer,) = prefill(prefiller, [other], PARAMS)
        asked = prompt if isinstance(other, dict) else new_prompt()
        recomputes(decoder, asked, transfer, "are of other tokens")
        wait_until_free(prefiller)


def test_pages_of_other_weights_are_never_used(start, recomputes, tmp_path):
    port, prompt = free_port(), new_prompt()
    other = checkpoints.write(tmp_path, "llama")
    data = bytearray((weights := other / "model.safetensors").read_bytes())
    data[-4] ^= 1
    weights.write_bytes(data)
    prefiller = start(prefiller_config(port), other)
    (transfer,) = prefill(prefiller, [prompt], PARAMS)
    recomputes(start(decoder_config(port)), prompt, transfer, "differ in their weights")
    wait_until_free(prefiller)


def test_pages_that_were_read_after_their_lease_ended_are_dropped(start, recomputes, monkeypatch):
    port, prompt, read = free_port(), new_prompt(), PageReader._read
    prefiller, decoder = (
        start(prefiller_config(port, kv_lease_duration=4), num_gpu_blocks_override=6),
        start(decoder_config(port)),
    )

    def read_late(*arguments):
        monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: 1e18))
        prefiller.generate(new_prompt(), PARAMS)  # which waits for the lease's pages, to reuse them
        return read(*arguments)

    monkeypatch.setattr(PageReader, "_read", read_late)
    (transfer,) = prefill(prefiller, [prompt], PARAMS)
    recomputes(decoder, prompt, transfer, "has ended the lease")
    assert stats(decoder)["transfer_received_bytes_total"]


def test_a_lease_ends_if_nobody_claims_it_and_requests_that_waited_for_its_pages_go_on(
    start, recomputes
):
    port, prompt = free_port(), new_prompt()
    prefiller = start(prefiller_config(port, kv_lease_duration=0.2), num_gpu_blocks_override=6)
    first, _ = prefill(prefiller, [prompt, new_prompt()], PARAMS)  # the cache holds one at a time
    assert stats(prefiller)["transfer_expired_leases_total"] >= 1
    wait_until_free(prefiller)
    recomputes(start(decoder_config(port)), prompt, first, "the lease has expired")


def test_a_lease_ends_with_a_decoder_that_hangs_up_or_falls_silent(pair, start):
    channel, offer = claim(prefill(pair[0], [new_prompt()], PARAMS)[0])
    assert len(offer.pages) == stats(pair[0])["held"] == 4
    channel.send(Renew())
    channel.close()
    wait_until_free(pair[0])

    prefiller = start(prefiller_config(free_port(), kv_lease_duration=1))
    channel, offer = claim(prefill(prefiller, [new_prompt()], PARAMS)[0])
    with pytest.raises(EOFError):
        channel.receive(60)
    channel.close()
    wait_until_free(prefiller)


def test_a_decoder_renews_the_lease_of_a_request_that_waits(start):
    port, prompt = free_port(), new_prompt()
    prefiller, decoder = (
        start(prefiller_config(port, kv_lease_duration=1.5)),
        start(decoder_config(port)),
    )
    step = decoder._engine.step

    def step_late():
        """Wait until a lease that was granted later has expired."""
        del decoder._engine.step
        prefill(prefiller, [new_prompt()], PARAMS)
        wait_for(lambda: stats(prefiller)["transfer_expired_leases_total"])
        return step()

    transfers, decoder._engine.step = prefill(prefiller, [prompt], PARAMS), step_late
    assert decode(decoder, [prompt], PARAMS, transfers)[0].num_cached_tokens == 64


def test_the_side_channel_tells_a_stranger_nothing_and_serves_on(pair):
    (prefiller, decoder), prompt = pair, new_prompt()
    (transfer,) = prefill(prefiller, [prompt], PARAMS)
    for wrong in (claim(transfer | {"remote_request_id": "0" * 32}), claim(transfer, VERSION + 1)):
        assert isinstance(wrong[1], Refusal)
        wrong[0].close()
    for garbage in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1" + msgspec.msgpack.encode(1)):
        with socket.create_connection(("127.0.0.1", transfer["remote_port"]), 60) as connection:
            connection.sendall(garbage)
            assert connection.recv(1) == b""
    assert decode(decoder, [prompt], PARAMS, [transfer])[0].num_cached_tokens == 64
    wait_until_free(prefiller)
