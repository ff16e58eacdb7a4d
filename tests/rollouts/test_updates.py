"""Updates in one process, against transformers and against an engine that starts on the update."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import SamplingParams
from core.errors import InvalidRequestError
from tests.rollouts.support import PROMPT, answer, trained
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import FAMILIES
from tests.support.oracle import errors, tiny

FULL = pytest.mark.full
NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return checkpoints.write_family(tmp_path_factory.mktemp("tied"), "llama-tied-biased")


@pytest.fixture(scope="module")
def llm(tied):
    with tiny(tied, dtype="float32") as llm:
        yield llm


def test_a_state_dict_is_served_by_the_captures_that_exist(llm, tied, monkeypatch):
    before = answer(llm)
    monkeypatch.setattr("core_cpu.capture.CallListCapturer.capture", None)
    first = llm.update_weights(trained(tied).state_dict())
    assert answer(llm) != before
    model = trained(tied, seed=2)
    assert llm.update_weights(model.named_parameters()) == first + 1
    assert errors(llm, model, PROMPT, 6).max() < 1e-4


def test_nothing_cached_outlives_an_update_or_a_reset(llm, tied):
    def cached():
        return llm.generate(PROMPT, SamplingParams(max_tokens=1))[0].num_cached_tokens

    cached()
    for change in (llm.reset_prefix_cache, lambda: llm.update_weights(tied)):
        assert cached() == 32
        change()
        assert cached() == 0


def test_partial_updates_add_up_and_keep_only_the_files_that_they_need(
    llm, tied, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("core.frontend.rollouts.update_files._SHARD_BYTES", 100_000)
    model = trained(tied)
    llm.update_weights(state := model.state_dict())
    for name in (NORM, DOWN, NORM, DOWN):
        llm.update_weights({name: state[name].mul_(1.2)}, partial=True)
    assert errors(llm, model, PROMPT, 6).max() < 1e-4
    assert len(list(tmp_path.iterdir())) == 3
    llm.update_weights(tied)
    assert not list(tmp_path.iterdir())


def test_a_trainer_may_delete_a_folder_once_a_partial_update_has_replaced_it(llm, tied, tmp_path):
    llm.update_weights(tied)
    for step in (1, 2, 3):
        (model := trained(tied, seed=step)).save_pretrained(tmp_path / str(step))
        shutil.rmtree(tmp_path / str(step - 1), ignore_errors=True)
        llm.update_weights(tmp_path / str(step), partial=True)
    assert errors(llm, model, PROMPT, 6).max() < 1e-4
    shutil.rmtree(tmp_path / "3")
    with pytest.raises(InvalidRequestError, match=r"3/model\.safetensors has changed"):
        llm.update_weights({NORM: torch.ones(96)}, partial=True)
    llm.update_weights(tied)


def test_a_tied_head_that_is_stored_too_is_never_left_behind_its_embedding(tied, tmp_path):
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    folder, model = shutil.copytree(tied, tmp_path / "both"), trained(tied)
    stored = load_file(folder / "model.safetensors")
    save_file(stored | {head: stored[embedding].clone()}, folder / "model.safetensors")
    state = model.state_dict()
    with tiny(folder, dtype="float32") as llm:
        with pytest.raises(InvalidRequestError, match=f"unchanged.*but no {head}"):
            llm.update_weights({embedding: state[embedding]}, partial=True)
        llm.update_weights({name: state.pop(name) for name in (head, embedding)}, partial=True)
        llm.update_weights(state, partial=True)
        assert errors(llm, model, PROMPT, 6).max() < 1e-4


def poisoned(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != DOWN}, f"no tensor {DOWN}.*partial=True"),
        (lambda s: s | {DOWN: s[DOWN].T}, r"shape \[200, 96\], and the model's is \[96, 200\]"),
        (lambda s: s | {"v_head.weight": s[NORM]}, "no use for v_head.weight"),
        (lambda s: s | {DOWN: poisoned(s[DOWN], torch.nan)}, f"{DOWN} has a NaN"),
        (lambda s: s | {NORM: poisoned(s[NORM], -torch.inf)}, f"{NORM} has a NaN"),
        (lambda s: s | {DOWN: s[DOWN].to(torch.int8)}, "stored as torch.int8"),
        (lambda s: s | {"lm_head.weight": s["lm_head.weight"] * 2}, "ties the two"),
        (lambda s: s | {NORM: s[NORM].numpy()}, "is a ndarray"),
        (lambda s: [*s.items(), (NORM, s[NORM])], "twice"),
        (lambda s: s.values(), "pairs of a name and a tensor"),
        (lambda s: {}, "no tensors"),
        (lambda s: None, "NoneType"),
        (lambda s: "/no/such/folder", "no folder"),
    ],
)
def test_a_bad_update_changes_nothing(llm, tied, spoil, message):
    before = answer(llm)
    with pytest.raises(InvalidRequestError, match=f"weights are unchanged.*{message}"):
        llm.update_weights(spoil(trained(tied, seed=3).state_dict()))
    assert answer(llm) == before


def test_a_bad_folder_changes_nothing(llm, tied, tmp_path):
    before = answer(llm)
    trained(tied, seed=4).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(InvalidRequestError, match=r"rms_norm_eps 0\.5"):
        llm.update_weights(tmp_path)
    (tmp_path / "config.json").unlink()
    shard = tmp_path / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InvalidRequestError, match="truncated"):
        llm.update_weights(tmp_path)
    with pytest.raises(InvalidRequestError, match=r"no use for model\.nrom\.weight"):
        llm.update_weights({"model.nrom.weight": torch.ones(96)}, partial=True)
    assert answer(llm) == before


def test_a_failure_halfway_through_loading_changes_nothing(llm, tied, monkeypatch):
    def fail(*_):
        raise MemoryError

    before = answer(llm)
    monkeypatch.setattr("core.layers.LMHead.load", fail)  # the last layer
    with pytest.raises(InvalidRequestError, match="MemoryError"):
        llm.update_weights(trained(tied, seed=5).state_dict())
    assert answer(llm) == before


def case(family, quick=False, **settings):
    name = " ".join([family, *map(str, settings.values())])
    return pytest.param(family, settings, id=name, marks=[FULL] * (not quick))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        case("llama", quantization="fp8", quick=True),
        case("deepseek-v3"),
        case("qwen3-next"),
        case("llama", dtype="bfloat16"),
        case("llama", model_impl="transformers"),
        case("llama", platform="reference"),
        case("llama-tied-biased", quantization="mxfp4", quantize_head=True),
        case("mixtral", quantization="nvfp4"),
        *(case(name) for name in ("gpt2", "gpt-oss", "gemma4-shared-kv", "nemotron3")),
        *(case(name) for name in ("deepseek-v3.2", "deepseek-v4")),
    ],
)
def test_an_update_gives_the_bits_of_a_start_on_it(tmp_path, family, settings):
    old = checkpoints.write_family(tmp_path / "old", family)
    trained(old).save_pretrained(tmp_path / "new")
    with tiny(tmp_path / "new", **settings) as fresh:
        expected = answer(fresh)
    with tiny(old, enable_sleep_mode=True, **settings) as llm:
        assert answer(llm) != expected
        llm.sleep(2)  # which zeroes the matrices, so any that is not written shows
        llm.update_weights(tmp_path / "new")
        llm.wake_up()
        assert answer(llm) == expected


def test_a_wider_update_is_rounded_to_the_served_dtype(tmp_path, caplog):
    old = checkpoints.write(tmp_path / "old", "llama", torch.bfloat16)
    state = {k: v if v.dim() > 1 else v.bfloat16() for k, v in trained(old).state_dict().items()}
    shutil.copytree(old, tmp_path / "new")
    save_file({k: v.bfloat16() for k, v in state.items()}, tmp_path / "new/model.safetensors")
    with tiny(tmp_path / "new") as fresh, tiny(old, load_format="dummy") as llm:
        with pytest.raises(InvalidRequestError, match="whole update before a partial"):
            llm.update_weights(state, partial=True)
        llm.update_weights(state)
        llm.update_weights(state)
        assert answer(llm) == answer(fresh)
    assert caplog.text.count("rounded to bfloat16") == 1


def test_a_quantised_checkpoint_takes_updates_in_its_own_format(tmp_path):
    plain = checkpoints.write(tmp_path / "plain", "llama")
    trained(plain).save_pretrained(tmp_path / "trained")
    old, new = (
        q.convert(tmp_path / name, tmp_path / name, q.BLOCK_FP8, lambda _: q.block_fp8)[0]
        for name in ("plain", "trained")
    )
    with tiny(new) as fresh, tiny(old) as llm:
        with pytest.raises(InvalidRequestError, match="start from the full-precision model"):
            llm.update_weights(plain)
        with pytest.raises(InvalidRequestError, match="unchanged"):
            llm.update_weights(load_file(plain / "model.safetensors"))
        llm.update_weights(new)
        assert answer(llm) == answer(fresh)


def test_a_new_static_scale_is_refused(tmp_path):
    folder = checkpoints.write(tmp_path, "llama")
    state, name = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.k_scale"
    save_file(state | {name: torch.tensor(0.5)}, folder / "model.safetensors")
    with tiny(folder, kv_cache_dtype="fp8") as llm:
        llm.update_weights({name: torch.tensor(0.5)}, partial=True)
        with pytest.raises(InvalidRequestError, match=r"from 0\.5 to 0\.25"):
            llm.update_weights({name: torch.tensor(0.25)}, partial=True)


@pytest.mark.parametrize(
    "family",
    [pytest.param(e, marks=[FULL] * (e != "mixtral")) for e in FAMILIES if e != "deepseek-v4"],
)
def test_tensors_are_taken_as_transformers_holds_them_in_memory(tmp_path, family):
    """It renames some of them when it saves, and takes its stacks of experts apart."""
    model = trained(folder := checkpoints.write_family(tmp_path / "old", family))
    model.save_pretrained(tmp_path / "new")
    with tiny(folder) as llm:
        llm.update_weights(model.state_dict(), partial=True)
        from_memory = answer(llm, 2)
        for weights in (model.state_dict(), tmp_path / "new"):
            llm.update_weights(weights)
            assert answer(llm, 2) == from_memory
