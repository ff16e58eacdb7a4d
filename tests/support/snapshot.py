"""`make snapshot`: freezes what this version offers and writes, as tests/released/VERSION."""

import codecs
import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import core
from core.plugins.hooks import API_VERSION
from tests.support import api_check, interface
from tests.support.checkpoints import random_tokens, write
from tests.support.processes import run_core, serve
from tests.support.releases import BATCH, FOLDER, SERVER_FLAGS, Release

TINY = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TINY_MOE = TINY | {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
EXPORTS = {
    "fp8": "plain -q fp8",
    "mxfp4": "plain -q mxfp4",
    "fp6": "plain -q fp6 --quant-exp-bits 2 --quantize-head",
    "deepspeedfp": "plain -q deepspeedfp --deepspeed-fp-bits 12",
    "moe-fp8": "moe -q fp8",
    "moe-mxfp4": "moe -q mxfp4",
    "moe-fp5": "moe -q fp5",
}
ON_PLAIN = {
    "keywords-fp6": {"quantization": "fp6", "quant_exp_bits": 2, "quantize_head": True},
    "keywords-deepspeedfp": {"quantization": "deepspeedfp", "deepspeed_fp_bits": 12},
    "plugin-model": {"hf_overrides": {"architectures": ["FrozenModelForCausalLM"]}},
    "plugin-quant": {"quantization": "frozen-quant", "platform": "reference"},
    "plugin-platform": {"platform": "frozen-platform", "strict_kernels": True},
}

YAML = """\
# Every spelling of a key.
model: acme/naïve-7b
max-model-len: 8K
max_num_seqs: 3
--block-size: 32
no-enable-prefix-caching: true
enforce-eager: yes
seed:
served-model-name: 1.10
revision: 2024-05-01
gpu-memory-utilization: 0.5
dtype: half
quantization: deepspeedfp
deepspeed-fp-bits: 6
kernel: {linear: reference}
hf-overrides:
  rope_scaling: {rope_type: linear, factor: 2.5}
speculative-config: '{"method": "ngram", "num_speculative_tokens": 2}'
api-key: [first, second]
num-prompts: 5  # another command's
"""
TOML = """\
model = "acme/naïve-7b"
max-model-len = "8k"
max_num_seqs = 3
no-enable-prefix-caching = true
served-model-name = ["a", "b"]
gpu-memory-utilization = 0.5
quantization = "fp6"
quant-exp-bits = 2
num-prompts = 5  # another command's

[kernel]
linear = "reference"
"""
ENCODINGS = {
    "utf-8": (b"", "utf-8", "\n"),
    "utf-8-bom-crlf": (codecs.BOM_UTF8, "utf-8", "\r\n"),
    "utf-8-cr": (b"", "utf-8", "\r"),
    "utf-16-le-crlf": (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
    "utf-16-be": (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
}


def core_command(*arguments, **options):
    done = run_core(*arguments, **options)
    assert done.returncode == 0, done.stderr


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def save_records(path, records):
    """A JSON object with one entry to a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in records.items())
    save(path, "{\n" + ",\n".join(lines) + "\n}\n")


def write_checkpoints(folder):
    write(folder / "plain", "llama", torch.bfloat16, **TINY)
    write(folder / "moe", "deepseek_v3", torch.bfloat16, **TINY_MOE)
    for name, arguments in EXPORTS.items():
        core_command("quantize", *arguments.split(), "-o", name, cwd=folder)
    shutil.rmtree(folder / "moe")


def write_interface(release, scratch):
    for module, text in api_check.stubs().items():
        save(release.folder / "api" / f"{module}.pyi", text)
    save_records(release.folder / "release.json", {"api_version": API_VERSION})
    with serve(scratch, release.folder / "checkpoints/plain", *SERVER_FLAGS) as server:
        facts = {
            "commands": interface.command_facts(),
            "registry": interface.registry_facts(),
            "server": interface.server_facts(server.url),
        }
    for name, lines in facts.items():
        save(release.folder / "interface" / f"{name}.txt", "\n".join(sorted(lines)) + "\n")


def write_settings(folder):
    values = {}
    for suffix, text in {"yaml": YAML, "toml": TOML}.items():
        for name, (mark, encoding, ending) in ENCODINGS.items():
            save(folder / f"{name}.{suffix}", mark + text.replace("\n", ending).encode(encoding))
    save(folder / "upper-case-suffix.YML", "port: 8001\n")
    save(folder / "empty.yml", "# Nothing is set.\n")
    for file in sorted(folder.iterdir()):
        settings = interface.settings_of("--config", file)
        given = settings.model_dump(mode="json", exclude_unset=True)
        values[file.name] = given.pop("plugin_settings", {}) | given
    save_records(folder.with_suffix(".json"), values)


def write_batch(folder):
    def request(name, prompt):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        line = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}
        return json.dumps(line, ensure_ascii=False)

    lines = [request("naïve", [3, 4]), "not JSON", request(7, [5]), request("last", [6, 7, 8])]
    save(folder / "batch/requests.jsonl", "\r\n".join(lines).encode("utf-16"))
    core_command(*BATCH, "-o", "batch/results.jsonl", cwd=folder)


def write_offloaded_pages(release):
    prompt = random_tokens(70, vocabulary=TINY["vocab_size"])
    tokens = release.offloading(release.folder / "offload", prompt).outputs[0].token_ids
    save_records(release.folder / "offload.json", {"prompt": prompt, "tokens": tokens})


def write_plugins_and_answers(release, scratch):
    for kind in ("model", "quant", "platform"):
        core_command("new-plugin", release.folder / "plugins" / f"frozen_{kind}", "--kind", kind)
    sys.path += map(str, release.install_plugins(scratch / "site"))
    cases = {name: (name, {}) for name in ("plain", *EXPORTS)}
    cases |= {name: ("plain", settings) for name, settings in ON_PLAIN.items()}
    answers = {}
    for name, (checkpoint, settings) in cases.items():
        case = {"checkpoint": checkpoint, "settings": {"dtype": "float32"} | settings}
        case["prompt"] = random_tokens(20, vocabulary=TINY["vocab_size"])
        answers[name] = case | release.answer(case)
    save_records(release.folder / "answers.json", answers)


def main():
    target = FOLDER / core.__version__
    if target.exists():
        sys.exit(f"{target} exists, and a release never changes. Raise core.__version__ first.")
    if leaked := [name for name in os.environ if name.startswith("CORE_")]:
        sys.exit(f"Unset {', '.join(leaked)}, which would change what is recorded.")
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        release = Release(scratch / "release")
        write_checkpoints(release.folder / "checkpoints")
        write_interface(release, scratch)
        write_settings(release.folder / "settings")
        write_batch(release.folder)
        write_offloaded_pages(release)
        write_plugins_and_answers(release, scratch)
        save(release.folder / "SHA256SUMS", "\n".join(release.checksums()) + "\n")
        shutil.copytree(release.folder, target)
    print(f"Wrote {target}. Commit it with the release.")


if __name__ == "__main__":
    main()
