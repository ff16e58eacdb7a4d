"""The roofline of a workload: each step takes its memory time or its compute time, if longer."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from load import Workload


class Machine(NamedTuple):
    """A machine's memory read bandwidth and fp32 multiply-add rate."""

    read_gb_s: float
    gflop_s: float


def measure_machine() -> Machine:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("limits.c"), Path(scratch, "limits")
        compiler = ["gcc", "-O3", "-march=native", "-fopenmp"]
        subprocess.run([*compiler, source, "-o", program], check=True)
        return Machine(**json.loads(subprocess.check_output(program)))


class WeightCounts(NamedTuple):
    """How many weights one token is multiplied by, in each part of a model."""

    attention: int
    mlp: int
    head_and_routers: int


def weights_per_token(config: dict) -> WeightCounts:
    """Count them for a Llama, a DeepSeek-V2-Lite or a gpt-oss."""
    c, hidden, heads = config, config["hidden_size"], config["num_attention_heads"]
    layers = c["num_hidden_layers"]
    if latent := c.get("kv_lora_rank"):
        nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        attention = hidden * (heads * (nope + rope + value) + latent + rope)
        attention += latent * heads * (nope + value)
    else:
        head_dim = c.get("head_dim") or hidden // heads
        attention = 2 * hidden * (heads + c["num_key_value_heads"]) * head_dim

    experts = c.get("n_routed_experts") or c.get("num_local_experts", 0)
    moe_layers = layers - c.get("first_k_dense_replace", 0) if experts else 0
    active = c.get("num_experts_per_tok", 0) + c.get("n_shared_experts", 0)
    widths = (layers - moe_layers) * c["intermediate_size"]
    widths += moe_layers * active * c.get("moe_intermediate_size", c["intermediate_size"])
    head_and_routers = hidden * (c["vocab_size"] + moe_layers * experts)
    return WeightCounts(layers * attention, 3 * hidden * widths, head_and_routers)


def ceiling(machine: Machine, config: dict, bits: float, work: Workload) -> float:
    """In tokens a second, for a Llama with weights of so many bits and a 16-bit cache."""
    attention, mlp, head = weights_per_token(config)
    body = attention + mlp
    queries = config["num_hidden_layers"] * config["hidden_size"]
    cached = 4 * queries * config["num_key_value_heads"] / config["num_attention_heads"]

    def seconds(old: int, new: int) -> float:
        """The time of a step that adds `new` tokens to the `old` ones of each client."""
        seen = work.prefix + old + (new + 1) / 2
        operations = 2 * work.clients * (new * (body + 2 * queries * seen) + head)
        read = (body + head) * bits / 8 + cached * (work.prefix + work.clients * old)
        return max(read / machine.read_gb_s, operations / machine.gflop_s) / 1e9

    decodes = (seconds(work.prompt + done, 1) for done in range(work.output - 1))
    counted = work.prompt if work.counts == "prompt_tokens" else work.output
    return work.clients * counted / (seconds(0, work.prompt) + sum(decodes))
