"""Updates and sleep beside adapters, drafters, offloading, transfers, images and pooling."""

import copy

import pytest
import torch
from peft import PeftModel
from transformers import AutoModel

from core import LLM, SamplingParams
from core.errors import InvalidRequestError
from core.testing.oracle import differences, scoring
from tests.images import checkpoints as vision
from tests.images.pictures import noise, said
from tests.lora.adapters import DENSE, save_adapter
from tests.pooling.checkpoints import write_model
from tests.rollouts.support import PROMPT, perturbed, trained
from tests.support import drafters
from tests.support.checkpoints import random_tokens
from tests.support.mtp import MTP, QwenMTP
from tests.support.oracle import errors, reference_model, scored, tiny
from tests.transfer.conftest import _tcp_on_loopback  # noqa: F401
from tests.transfer.pairs import bits, decode, decoder_config, free_port, prefill, prefiller_config

FULL = pytest.mark.full
SAMPLED = SamplingParams(max_tokens=24, seed=0, ignore_eos=True, logprobs=0)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_an_adapter_stays_loaded_and_applies_to_the_new_weights(tiny_llama, tmp_path):
    def matches_peft(request):
        oracle = PeftModel.from_pretrained(trained(tiny_llama), request.lora_path).eval()
        (output,) = llm.generate(PROMPT, scoring(6), lora_request=request)
        return differences(output, oracle, 6).max() < 2e-4

    settings = {"enable_lora": True, "max_loras": 2, "enable_sleep_mode": True, "dtype": "float32"}
    older = save_adapter(reference_model(tiny_llama), tmp_path / "older", target_modules=DENSE)
    # PEFT saves a copy of an adapted embedding, which must be that of the weights now served.
    newer = save_adapter(trained(tiny_llama), tmp_path / "newer", target_modules=["embed_tokens"])
    with tiny(tiny_llama, **settings) as llm:
        assert not matches_peft(older)
        with pytest.raises(InvalidRequestError, match="nor a copy of the base"):
            matches_peft(newer)
        llm.sleep(2)
        llm.update_weights(trained(tiny_llama).state_dict())
        llm.wake_up()
        assert matches_peft(older)
        assert matches_peft(newer)


@pytest.mark.usefixtures("always_draft")
def test_a_draft_model_keeps_its_weights_and_refills_its_cache(tiny_llama, tmp_path):
    """The drafter is the target's next version, so only then are its drafts all accepted."""
    (model := trained(tiny_llama)).save_pretrained(tmp_path)
    drafting = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    with tiny(tmp_path) as plain:
        expected = bits(plain.generate(PROMPT, SAMPLED))
    with tiny(tiny_llama, speculative_config=drafting, enable_sleep_mode=True) as llm:
        (before,) = llm.generate(PROMPT, SAMPLED)
        assert before.num_accepted_tokens < before.num_drafted_tokens / 2
        llm.update_weights(model.state_dict())
        for level in (0, 1, 2):
            llm.sleep(level)
            llm.wake_up()
            (output,) = llm.generate(PROMPT, SAMPLED)
            assert bits([output]) == expected
            assert output.num_accepted_tokens >= output.num_drafted_tokens - 3 > 0


@pytest.mark.parametrize("name", ["eagle3 small", pytest.param("dflash small", marks=FULL)])
@pytest.mark.usefixtures("always_draft")
def test_a_drafter_goes_on_reading_the_layers_of_an_updated_target(name, tmp_path):
    def run(llm):
        outputs = llm.generate(drafters.PROMPTS, SAMPLED.model_copy(update={"temperature": 0}))
        return bits(outputs), [each.num_accepted_tokens for each in outputs]

    drafter = drafters.drafter(name)
    trained(drafter.target.folder).save_pretrained(tmp_path)
    with drafters.drafting(drafter, enable_sleep_mode=True) as llm:
        before = run(llm)
        assert sum(before[1]) > 0
        llm.update_weights(tmp_path)
        with tiny(tmp_path, dtype="float32") as plain:
            assert run(llm)[0] == run(plain)[0] != before[0]
        llm.sleep(2)
        llm.update_weights(drafter.target.folder)
        llm.wake_up()
        assert run(llm) == before


@FULL
@pytest.mark.usefixtures("always_draft")
def test_a_partial_update_keeps_the_mtp_layer_that_a_trainer_lacks(tmp_path):
    mtp = QwenMTP(tmp_path)
    model = perturbed(copy.deepcopy(mtp.main), size=0.001)
    greedy = SamplingParams(max_tokens=30, temperature=0, frequency_penalty=1, ignore_eos=True)
    with tiny(mtp.folder, speculative_config=MTP, enable_sleep_mode=True, dtype="float32") as llm:
        assert errors(llm, model, PROMPT, 6).max() > 1e-3
        llm.sleep(2)
        with pytest.raises(InvalidRequestError, match=r"no tensor mtp\..*partial=True"):
            llm.update_weights(model.state_dict())
        llm.update_weights(model.state_dict(), partial=True)
        llm.wake_up()
        assert errors(llm, model, PROMPT, 6).max() < 2e-4
        (output,) = llm.generate(PROMPT, greedy)
        assert output.num_accepted_tokens > 0.2 * output.num_drafted_tokens


@pytest.mark.parametrize("tier", [pytest.param("host", marks=FULL), "disk"])
def test_offloaded_pages_outlast_sleep_and_serve_no_other_weights(tiny_llama, tmp_path, tier):
    def run(llm):
        """Answer the prompt, and then push its pages off the device."""
        (output,) = llm.generate(PROMPT, SAMPLED)
        llm.generate(random_tokens(120, seed=1), SamplingParams(max_tokens=4, ignore_eos=True))
        return output.num_cached_tokens, bits([output])

    trained(tiny_llama).save_pretrained(tmp_path / "new")
    with tiny(tmp_path / "new") as fresh:
        _, new = run(fresh)
    settings = {"num_gpu_blocks_override": 8, "max_model_len": 128, "enable_sleep_mode": True}
    settings |= {"kv_offloading_size": 0.1} if tier == "host" else {"kv_offloading_dir": tmp_path}
    with tiny(tiny_llama, **settings) as llm:
        _, old = run(llm)
        llm.sleep(2)
        llm.wake_up()
        assert run(llm) == (32, old)
        llm.update_weights(tmp_path / "new")
        assert [run(llm), run(llm)] == [(0, new), (32, new)]
        llm.reset_prefix_cache()
        assert run(llm) == (0, new)
    if tier == "disk":
        with tiny(tiny_llama, **settings) as restarted:
            assert run(restarted) == (32, old)


def test_pages_are_transferred_only_between_servers_with_the_same_weights(tiny_llama):
    def run():
        for llm in (prefiller, decoder):
            llm.reset_prefix_cache()
        outputs = decode(decoder, [PROMPT], SAMPLED, prefill(prefiller, [PROMPT], SAMPLED))
        return outputs[0].num_cached_tokens, bits(outputs)

    port, state = free_port(), trained(tiny_llama).state_dict()
    with (
        tiny(tiny_llama, kv_transfer_config=prefiller_config(port)) as prefiller,
        tiny(tiny_llama, kv_transfer_config=decoder_config(port)) as decoder,
    ):
        old = bits(decoder.generate(PROMPT, SAMPLED))
        assert run() == (32, old)
        prefiller.update_weights(state)
        assert run() == (0, old)
        decoder.update_weights(state)
        new = bits(decoder.generate(PROMPT, SAMPLED))
        assert new != old
        assert run() == (32, new)
        prefiller.update_weights({"model.norm.weight": state["model.norm.weight"]}, partial=True)
        assert run() == (0, new)


@FULL
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "idefics3"])
def test_a_vision_tower_is_updated_and_encodes_its_images_again(name):
    old, picture = vision.checkpoint(name), noise(40, 40)
    new, chat = copy.copy(old), [said("What is ", picture)]
    new.model = perturbed(copy.deepcopy(old.model))
    with old.llm(kv_cache_dtype="float32", enable_sleep_mode=True) as llm:
        llm.chat(chat, scoring(1))
        llm.sleep(2)
        llm.update_weights(new.model.state_dict())
        llm.wake_up()
        (output,) = llm.chat(chat, scoring(4))
    expected = new.logprobs(old.inputs(chat, [picture]), output.outputs[0].token_ids)
    assert (scored(output) - expected).abs().max() < 5e-4


@FULL
def test_an_encoder_sleeps_and_is_updated(tmp_path):
    write_model(tmp_path, "BertModel")
    model, ids = perturbed(AutoModel.from_pretrained(tmp_path).eval()), [2, 5, 7, 9, 3]
    with LLM(tmp_path, dtype="float32", enable_sleep_mode=True, log_level="warning") as llm:
        llm.sleep(2)
        llm.update_weights(model.state_dict())
        llm.wake_up()
        (output,) = llm.embed([ids])
    first = model(torch.tensor([ids])).last_hidden_state[0, 0]
    assert output.outputs.embedding == pytest.approx((first / first.norm()).tolist(), abs=1e-4)
