"""Command lines, settings files and scripts that were written for vLLM or ATOM."""

import json
import shlex
from collections import Counter

import pytest

from core import LLM, SamplingParams, TextPrompt, TokensPrompt
from core.cli import main
from core.cli.flags import parse_settings
from core.errors import InvalidRequestError, StartupError
from core.frontend.assets import Assets
from core.plugins import Registry
from core.plugins.configuration import configure
from core.settings import flag
from core_api.migration import ATOM, VLLM
from core_api.settings import ServeSettings
from tests.configs import SHAPES
from tests.support import checkpoints
from tests.support.oracle import tiny

ROWS = (*VLLM, *ATOM)
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def parse():
    registry = Registry.discover()

    def parse(line, command="serve"):
        settings = parse_settings(registry.commands[command], shlex.split(line), registry)
        return settings.model_dump(exclude_unset=True, exclude={"cache_dir", "platform"})

    return parse


def test_each_flag_has_one_verdict_and_only_cores_own_are_called_the_same():
    assert max(Counter(name for row in ROWS for name in row.names).values()) == 1
    own = {*map(flag, ServeSettings.model_fields), "--config", "--disable-log-stats"}
    for row in ROWS:
        for name in set(row.names) - {"disable-log-stats"}:
            assert (f"--{name}" in own) == (row.verdict == "same" or row.amends), name


def spelled(verdict):
    flags = [each for row in ROWS if row.verdict == verdict for each in row.flags()]
    return [flag(each.name) + ("" if each.takes == "nothing" else " 7") for each in flags]


def test_every_accepted_flag_is_noted_and_sets_nothing(parse, caplog):
    words = spelled("accepted")
    assert parse(f"some/model {' '.join(words)}") == {"model": "some/model"}
    assert all(f"{word.split()[0]}: " in caplog.text for word in words)


def test_every_refusal_and_unknown_flag_is_named_at_once(parse):
    words = spelled("refused")
    with pytest.raises(StartupError) as refusal:
        parse(f"--novel 3 some/model {' '.join(words)} --max-model-length=5 --dtype int3 --x.y 1")
    message = str(refusal.value)
    assert all(f"{word.split()[0]}: " in message for word in words)
    assert (
        "no flag --novel. There is no flag --max-model-length. Did you mean --max-model-len?"
        in message
    )
    assert "no flag --x." in message
    assert "--dtype should be" in message


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--enable-chunked-prefill --tokenizer-mode auto --no-enable-log-requests", {}),
        (
            "--disable-log-requests --no-enable-moe-shared-loras --cpu-offload-gb 0 --nnodes 1 -O3",
            {},
        ),
        (
            """--limit-mm-per-prompt '{"image": {"count": 2}}' --limit-mm-per-prompt.video=0""",
            {"limit_mm_per_prompt": {"image": 2, "video": 0}},
        ),
        ("-cc.pass_config.fuse True -dcp 8 --load_format runai_streamer", {"load_format": "auto"}),
        ("""-cc '{"cudagraph_mode": "NONE"}'""", {"enforce_eager": True}),
        ("-ep -dpb ray", {"enable_expert_parallel": True, "distributed_executor_backend": "ray"}),
        ("--exclude-tools-when-tool-choice-none", {}),
        ("--disable-uvicorn-access-log", {"access_log": False}),
        (
            "--max-num-queued-reqs 5 --tensor-parallel 4",
            {"max_queue_length": 5, "tensor_parallel_size": 4},
        ),
        ("--method mtp --num-speculative-tokens 3", {"speculative_config": MTP}),
        ("--spec-method deepseek_mtp --spec-tokens 3", {"speculative_config": MTP}),
        (
            "--spec-method eagle3 --spec-model a/b --spec-tokens 3",
            {"speculative_config": MTP | {"method": "eagle3", "model": "a/b"}},
        ),
        (
            """-sc '{"method": "mtp", "moe_backend": "x"}' -sc.num_speculative_tokens=3""",
            {"speculative_config": MTP},
        ),
        (
            "--speculative-config.method ngram --speculative_config.num_speculative_tokens 3",
            {"speculative_config": MTP | {"method": "ngram"}},
        ),
        (
            """--hf-overrides.a_b.c 2 --hf-overrides '{"a_b": {"d": 1}}' --rope-theta 5""",
            {"hf_overrides": {"a_b": {"c": 2, "d": 1}, "rope_theta": 5}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "--port 8006 --server-port 81 --kv_cache_dtype bf16 --load_dummy --level 3",
            {"port": 81, "kv_cache_dtype": "bfloat16", "load_format": "dummy"},
        ),
        (
            """--online_quant_config '{"global_quant_config": "ptpc_fp8"}'""",
            {"quantization": "fp8"},
        ),
    ],
)
def test_what_a_line_means(parse, line, settings):
    assert parse(line) == settings


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('--dspark-config {"a":1}', "DSpark drafters are not supported"),
        ("--limit-mm-per-prompt.images 4", "has a limit for .images."),
        ("--load-format mistral", "Mistral's own format"),
        ("--generation-config ./folder", "--override-generation-config"),
        ("--compilation-config {", "--compilation-config: It is not valid JSON"),
        ("--hf-overrides { --hf-overrides.a 1", "--hf-overrides is not valid JSON"),
        ("--hf-overrides.a", "needs a value"),
        ("--num-speculative-tokens 3", 'needs a "method", or a "model"'),
        ("--device-ids 0", "CUDA_VISIBLE_DEVICES"),
        ("--hf-token hf_secret", r"^--hf-token: Set the variable HF_TOKEN[^_]*$"),
    ],
)
def test_a_value_that_is_refused(parse, line, message):
    with pytest.raises(StartupError, match=message):
        parse(line)


def test_vllms_settings_file(parse, tmp_path, monkeypatch):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        'compilation-config: \'{"cudagraph_mode": "NONE"}\'\nno-enable-chunked-prefill: true\n'
        "load-format: fastsafetensors\nmax-num-active-seqs: 4\nmax-num-queued-reqs: 5\n"
    )
    monkeypatch.setenv("CORE_MAX_QUEUE_LENGTH", "6")
    assert parse(f"--config {path} --max-num-seqs 3") == {
        "enforce_eager": True,
        "load_format": "auto",
        "max_num_seqs": 3,
        "max_queue_length": 6,
    }
    path.write_text("enable-moe-shared-loras: true")
    with pytest.raises(StartupError, match=r"vllm\.yaml: enable-moe-shared-loras: An adapter may"):
        parse(f"--config {path}")
    assert parse(f"--config {path}", "doctor") == {}


def test_a_plugins_own_setting_comes_before_a_foreign_flag(install_plugin):
    install_plugin(
        "rival",
        "from core.plugins import SettingsEntry, hookimpl\n"
        "from core.settings import PluginSettings\n"
        "class Own(PluginSettings):\n    uds: str = ''\n"
        "@hookimpl\ndef core_settings():\n    yield SettingsEntry('rival:Own')\n",
    )
    assert configure(uds="mine")[0].plugin_settings["uds"] == "mine"


def test_kubernetes_variable_for_a_service_named_core(parse, monkeypatch):
    monkeypatch.setenv("CORE_PORT", "tcp://127.0.0.1:8000")
    assert parse("") == {}


def test_help_is_grouped_with_the_common_flags_first(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    marks = ["common options:", "  --port", "several devices:", "CORS and TLS:", "  --ssl-keyfile"]
    assert [text.index(mark) for mark in marks] == sorted(map(text.index, marks))
    assert text.index("  -tp") < text.index("the model and its files:")
    assert "--swap-space" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tool-call-parser", "novel"], "No installed plugin provides --tool-call-parser"),
        (["--chat-template", "{% if %}"], "--chat-template is not valid Jinja"),
        (["--override-generation-config.top_p", "7"], "top_p should be less than"),
        (["--lora-modules", "a=b"], "needs --enable-lora"),
    ],
)
def test_plan_refuses_what_serve_would(tiny_llama, capsys, flags, message):
    assert main(["plan", str(tiny_llama), "--port=1", "--swap-space=4", *flags]) == 1
    assert message in capsys.readouterr().err


def test_sampling_defaults_can_be_overridden(tiny_llama):
    settings = {"model": tiny_llama, "skip_tokenizer_init": True, "generation_config": "vllm"}
    override = {"temperature": 0.5, "max_new_tokens": 9}
    defaults = Assets.load(*configure(**settings, override_generation_config=override)).defaults
    assert (defaults["temperature"], defaults["max_tokens"], defaults["top_p"]) == (0.5, 9, 1)


FEW_EXPERTS = {"num_hidden_layers": 8, "n_routed_experts": 32}


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        (FEW_EXPERTS, False),
        (FEW_EXPERTS | {"moe_intermediate_size": 1 << 16}, True),
        pytest.param({}, True, marks=pytest.mark.full),
    ],
)
def test_dp_with_expert_parallelism_shares_only_what_must_be(tmp_path, capsys, changes, shared):
    config = SHAPES["deepseek-r1"] | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["-dp", "8", "--enable-expert-parallel", "--gpu=mi300x", "--platform=rocm", "--json"]
    assert main(["plan", str(tmp_path), *flags, "--max-num-batched-tokens=512"]) == 0
    assert json.loads(capsys.readouterr().out)["dp_attention"] == shared


SMALL_DEVICES = """
import os
from core.platforms import Memory
from core.platforms.reference import ReferencePlatform
from core.plugins import PlatformEntry, hookimpl

class Small(ReferencePlatform):
    def memory(self):
        return Memory(*[int(os.environ["SMALL_BYTES"])] * 2)

@hookimpl
def core_platforms():
    yield PlatformEntry("small", "small:Small", probe=lambda: "little memory")
"""


@pytest.mark.full
def test_a_start_falls_back_to_dp_attention(tmp_path, install_plugin, monkeypatch, caplog):
    folder = checkpoints.write(tmp_path, "mixtral", num_local_experts=64, intermediate_size=400)
    install_plugin("small", SMALL_DEVICES)
    monkeypatch.setenv("SMALL_BYTES", str((folder / "model.safetensors").stat().st_size * 9 // 10))
    limits = {"max_num_batched_tokens": 32, "max_model_len": 32, "num_gpu_blocks_override": 8}
    params = SamplingParams(temperature=0, max_tokens=4)
    expected = tiny(folder, platform="reference").generate([5, 6, 7], params)[0].outputs
    parallel = {"data_parallel_size": 2, "enable_expert_parallel": True}
    with tiny(folder, platform="small", **parallel, **limits) as llm:
        assert llm.generate([5, 6, 7], params)[0].outputs == expected
    assert "2 whole copies of the model do not fit" in caplog.text


def test_an_offline_script():
    keywords = {"disable_log_stats": True, "swap_space": 0, "hf_overrides": None, "task": "auto"}
    with LLM(model=checkpoints.SMOL, max_model_len=128, max_num_seqs=2, **keywords) as llm:
        params = llm.get_default_sampling_params()
        params.temperature, params.max_tokens = 0, 3
        text = "One, two, three, four, five, six, seven, eight, nine, ten, eleven,"
        (first,) = llm.generate(TextPrompt(prompt=text), params, lora_request=None, priority=None)
        assert (first.outputs[0].text[:7], first.outputs[0].finished()) == (" twelve", True)

        prompt, silent = TokensPrompt(prompt_token_ids=first.prompt_token_ids), params.clone()
        silent.detokenize = False
        (again,) = llm.generate([prompt], silent)
        assert (again.outputs[0].text, again.outputs[0].token_ids) == (
            "",
            first.outputs[0].token_ids,
        )
        assert (again.num_cached_tokens, params.detokenize) == (16, True)
        assert llm.reset_prefix_cache()
        assert [llm.generate(prompt, silent)[0].num_cached_tokens for _ in "ab"] == [0, 16]

        chat, template = [{"role": "user", "content": "Hi"}], "Q: {{ messages[-1].content }}"
        options = {"chat_template": template, "chat_template_content_format": "auto"}
        assert llm.chat(chat, params, **options)[0].prompt == "Q: Hi"
        assert "<|im_start|>" in llm.chat(chat, params)[0].prompt
        with pytest.raises(InvalidRequestError, match="should be a LoRARequest"):
            llm.generate(text, lora_request=object())
    with pytest.raises(ValueError, match="stop strings need detokenize"):
        SamplingParams(detokenize=False, stop="x")
    with pytest.raises(StartupError, match=r"shared-loras: An.* --cpu-offload-gb: Offloading"):
        LLM(enable_moe_shared_loras=True, cpu_offload_gb=4)
