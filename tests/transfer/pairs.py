"""A prefiller and a decoder, and the router's part between them."""

import socket

from tests.support.processes import wait_for

HOLD = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def transfer_config(role, buffer=None, **options):
    config = {"kv_connector": "NixlConnector", "kv_role": role}
    return (
        config
        | {"kv_connector_extra_config": options}
        | ({"kv_buffer_size": buffer} if buffer else {})
    )


def prefiller_config(port, **options):
    return transfer_config("kv_producer", side_channel_port=port, **options)


def decoder_config(*ports, **options):
    peers = [f"127.0.0.1:{port}" for port in ports]
    return transfer_config("kv_consumer", allowed_peers=peers, **options)


def with_transfer(params, transfer, **changes):
    return params.model_copy(update={"extra_args": {"kv_transfer_params": transfer}, **changes})


def prefill(llm, prompts, params):
    """Return the `kv_transfer_params` of each prompt."""
    outputs = llm.generate(prompts, with_transfer(params, HOLD, max_tokens=1))
    return [output.kv_transfer_params for output in outputs]


def decode(llm, prompts, params, transfers):
    return llm.generate(prompts, [with_transfer(params, each) for each in transfers])


def stats(llm):
    """An `LLM`'s engine runs only within `generate`, so this gives it a turn."""
    llm._engine.step()
    found = llm._engine.scheduler.stats
    return found.connectors | {"held": found.held_pages}


def wait_until_free(llm):
    wait_for(lambda: not stats(llm)["held"], seconds=60)
    assert not stats(llm).get("transfer_leases")


def bits(outputs):
    return [[(c.token_ids, c.logprobs) for c in output.outputs] for output in outputs]
