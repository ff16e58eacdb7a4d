"""Sleep and updates while requests run in other processes, over HTTP and across restarts."""

import asyncio
import os
import signal

import httpx
import pytest
from starlette.testclient import TestClient

from core import AsyncLLM, SamplingParams
from core.errors import EngineDeadError, InvalidRequestError
from core_api.app import create_app
from core_api.service import Service
from core_api.settings import ServeSettings
from tests.parallel.commands import Note
from tests.parallel.test_equivalence import ranks
from tests.rollouts.support import PROMPT, answer, trained
from tests.support import checkpoints
from tests.support.oracle import expected_logprobs, reference_model, tiny
from tests.support.processes import serve

LENGTH = 400


class Reader:
    """One long request, whose stream is read only when the test says."""

    def __init__(self, llm, length=LENGTH):
        params = SamplingParams(max_tokens=length, seed=0, ignore_eos=True, logprobs=0)
        self._stream, self.tokens, self.logprobs = llm.generate(PROMPT, params), [], []

    async def read(self, to_the_end=True):
        async for output in self._stream:
            (choice,) = output.outputs
            self.tokens += choice.token_ids
            self.logprobs += [
                p[t].logprob for t, p in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
            self.reason, self.cached = choice.finish_reason, output.num_cached_tokens
            if not to_the_end:
                break
        return self

    def is_from(self, model):
        expected = expected_logprobs(model, PROMPT + self.tokens)[len(PROMPT) - 1 :].tolist()
        return self.logprobs == pytest.approx(expected, abs=2e-4)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    settings = {"skip_tokenizer_init": True, "dtype": "float32", "log_level": "warning"}
    llm = AsyncLLM(tiny_llama, enable_sleep_mode=True, max_num_seqs=4, **settings)
    yield llm
    llm.close()


async def held_midway(llm):
    """Start a request, and take it out of the engine as a slow reader would."""
    reader = await Reader(llm).read(to_the_end=False)
    llm._pool.pause(llm._client._output_processor.unfinished_ids(), True)
    return reader


def test_no_request_mixes_two_versions(engine, tiny_llama):
    old, new = trained(tiny_llama, seed=1), trained(tiny_llama, seed=2)

    async def scenario():
        await engine.update_weights(old.state_dict())
        running = await held_midway(engine)
        update = asyncio.create_task(engine.update_weights(new.state_dict()))
        while engine._client.gate.is_open:
            await asyncio.sleep(0)
        late = asyncio.create_task(Reader(engine, 20).read())
        update.cancel()  # as when its client hangs up, which must not leave it half done
        return await late, await running.read()

    late, running = asyncio.run(scenario())
    assert (len(running.tokens), running.is_from(old), running.is_from(new)) == (
        LENGTH,
        True,
        False,
    )
    assert (late.is_from(new), late.cached) == (True, 0)


def test_sleep_aborts_or_keeps_what_runs_and_holds_what_comes(engine, tiny_llama):
    async def scenario():
        await engine.update_weights(tiny_llama)
        whole, aborted = await Reader(engine).read(), await held_midway(engine)
        await engine.sleep()
        assert (await aborted.read()).reason == "abort"
        assert aborted.tokens == whole.tokens[: len(aborted.tokens)]
        waiting = asyncio.create_task(Reader(engine, 5).read())
        await engine.wake_up(["weights"])
        assert (waiting.done(), engine.ready) == (False, False)
        await engine.wake_up()
        assert (await waiting).logprobs == whole.logprobs[:5]

        kept = await held_midway(engine)
        await engine.sleep(2, "keep")
        with pytest.raises(InvalidRequestError, match="would go on with other weights"):
            await engine.update_weights(tiny_llama)
        await engine.wake_up()
        assert (await kept.read()).logprobs == whole.logprobs

    asyncio.run(scenario())


def kill_a_rank(llm, rank=-1):
    pool = llm._pool if isinstance(llm, AsyncLLM) else llm._engine.pool
    os.kill(pool.call(Note()).result()[rank][-1], signal.SIGKILL)


def test_a_restart_comes_back_with_the_current_version(engine, tiny_llama):
    model = trained(tiny_llama, seed=3)

    async def scenario():
        await engine.update_weights(state := model.state_dict())
        await engine.update_weights(
            {"model.norm.weight": state["model.norm.weight"].mul_(2)}, partial=True
        )
        running = await held_midway(engine)
        await engine.sleep(1, "keep")
        kill_a_rank(engine)
        await engine.wake_up()
        return await running.read()

    assert asyncio.run(scenario()).is_from(model)
    assert engine.stats.restarts == 1


@pytest.mark.full
def test_a_restart_refuses_if_the_current_version_is_gone(tiny_llama, tmp_path):
    with tiny(tiny_llama, distributed_executor_backend="mp", max_restarts=1) as llm:
        trained(tiny_llama).save_pretrained(tmp_path)
        llm.update_weights(tmp_path)
        trained(tiny_llama, seed=2).save_pretrained(tmp_path)
        kill_a_rank(llm)
        with pytest.raises(EngineDeadError, match=r"Version 1 of the weights.*has changed"):
            answer(llm)


@pytest.mark.parametrize(
    ("family", "flags", "settings"),
    [
        ("llama-tied-biased", "tp2", {"quantization": "fp8"}),
        pytest.param("llama-tied-biased", "pp2", {}, marks=pytest.mark.full),
        pytest.param("llama", "dp2", {}, marks=pytest.mark.full),
        pytest.param("mixtral", "dp2 dpa ep", {}, marks=pytest.mark.full),
    ],
)
def test_every_rank_and_replica_is_updated(tmp_path, family, flags, settings):
    old = checkpoints.write_family(tmp_path / "old", family)
    (model := trained(old)).save_pretrained(tmp_path / "new")
    prompts = [checkpoints.random_tokens(30, seed) for seed in range(4)]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=0)

    def logprobs(llm):
        return [each.outputs[0].cumulative_logprob for each in llm.generate(prompts, params)]

    with tiny(tmp_path / "new", dtype="float32", **settings) as one_rank:
        expected = logprobs(one_rank)
    with tiny(old, dtype="float32", enable_sleep_mode=True, **ranks(flags), **settings) as llm:
        before, state = logprobs(llm), model.state_dict()
        last = next(name for name in reversed(state) if ".layers.1." in name)
        with pytest.raises(InvalidRequestError, match="has the shape"):
            llm.update_weights({last: state[last][1:]}, partial=True)
        assert logprobs(llm) == before
        llm.sleep(2)
        llm.update_weights(tmp_path / "new")
        llm.wake_up()
        assert logprobs(llm) == pytest.approx(expected, abs=2e-4)


def client(llm, **flags):
    settings = ServeSettings.create(model=llm.model_name, **flags)
    return TestClient(create_app(Service(llm, settings, None), settings), "http://127.0.0.1")


def test_the_routes_are_off_by_default(engine):
    with client(engine) as http:
        for path in ("/sleep", "/wake_up", "/reset_prefix_cache", "/update_weights_from_disk"):
            assert http.post(path).status_code == 404


def drive(http, folder, scratch):
    """What a trainer does with the server of the model in `folder`."""

    def serves(model):
        body = {"prompt": PROMPT, "max_tokens": 5, "logprobs": 0, "return_token_ids": True}
        (choice,) = http.post("/v1/completions", json=body).json()["choices"]
        expected = expected_logprobs(model, PROMPT + choice["token_ids"])[len(PROMPT) - 1 :]
        return choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)

    def update(path):
        return http.post("/update_weights_from_disk", json={"model_path": str(path)})

    (model := trained(folder, seed=4)).save_pretrained(scratch / "new")
    version = update(folder).json()["weight_version"]
    assert http.post("/sleep?level=2").json() == {"status": "sleeping"}
    assert [http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    assert 'sleep_state="discard_all"} 1.0' in http.get("/metrics").text
    http.post("/wake_up?tags=weights").raise_for_status()
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert update(scratch / "new").json() == {"success": True, "weight_version": version + 1}
    assert http.post("/wake_up?tags=kv_cache").json() == {"status": "awake"}
    for path in ("/sleep?level=3", "/sleep?mode=never", "/wake_up?tags=all"):
        assert http.post(path).status_code == 400, path
    for path in (scratch / "absent", scratch, "~nobody-here/\0" + "x" * 5000):
        assert update(path).status_code == 400, path
    assert http.post("/collective_rpc", json={"method": "sleep"}).status_code == 400
    assert http.post("/reset_prefix_cache").json() == {"success": True}
    assert serves(model)
    http.post("/collective_rpc", json={"method": "reload_weights"}).raise_for_status()
    assert serves(reference_model(folder))


def test_a_trainer_drives_the_routes(engine, tiny_llama, tmp_path):
    with client(engine, server_dev_mode=True) as http:
        drive(http, tiny_llama, tmp_path)


def test_a_hub_models_reload_is_refused_once_it_would_have_an_effect(
    engine, tiny_llama, monkeypatch
):
    monkeypatch.setattr(engine, "model_name", "owner/model")
    reload = {"method": "reload_weights"}
    with client(engine, server_dev_mode=True) as http:
        http.post("/collective_rpc", json=reload).raise_for_status()
        named = reload | {"kwargs": {"weights_path": str(tiny_llama)}}
        http.post("/collective_rpc", json=named).raise_for_status()
        refusal = http.post("/collective_rpc", json=reload)
    assert (refusal.status_code, "weights_path" in refusal.text) == (400, True)


@pytest.mark.full
def test_a_trainer_drives_a_server_that_was_started_as_vllm_is(tiny_llama, tmp_path):
    flags = ["--skip-tokenizer-init", "--dtype=float32", "--enable-sleep-mode", "--max-num-seqs=4"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        serve(tmp_path, tiny_llama, *flags, env=environment) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        drive(http, tiny_llama, tmp_path)
