"""How fast this machine could run a workload: per step, the longer of reading and multiplying."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from load import Workload


class Machine(NamedTuple):
    read_gb_s: float
    gflop_s: float


def measure_machine() -> Machine:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("limits.c"), Path(scratch, "limits")
        compiler = ["gcc", "-O3", "-march=native", "-fopenmp"]
        subprocess.run([*compiler, source, "-o", program], check=True)
        return Machine(**json.loads(subprocess.check_output(program)))


def weights_per_token(config: dict) -> tuple[int, int]:
    """Of a Llama or a DeepSeek-V2-Lite: those of the layers, and those of the head and routers."""
    c, hidden, heads = config, config["hidden_size"], config["num_attention_heads"]
    layers, sparse, experts = c["num_hidden_layers"], 0, 0
    if latent := c.get("kv_lora_rank"):
        nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        attention = hidden * (heads * (nope + rope + value) + latent + rope)
        attention += latent * heads * (nope + value)
        sparse = layers - c["first_k_dense_replace"]
        experts = (c["num_experts_per_tok"] + c["n_shared_experts"]) * c["moe_intermediate_size"]
    else:
        attention = 2 * hidden * (heads + c["num_key_value_heads"]) * (hidden // heads)
    widths = (layers - sparse) * c["intermediate_size"] + sparse * experts
    routed = sparse * c.get("n_routed_experts", 0)
    return layers * attention + 3 * hidden * widths, hidden * (c["vocab_size"] + routed)


def ceiling(machine: Machine, config: dict, bits: float, work: Workload) -> float:
    """In tokens a second, for a Llama with weights of so many bits and a 16-bit cache."""
    body, head = weights_per_token(config)
    queries = config["num_hidden_layers"] * config["hidden_size"]
    cached = 4 * queries * config["num_key_value_heads"] / config["num_attention_heads"]

    def seconds(old: int, new: int) -> float:
        """A step that adds tokens to each client's own."""
        seen = work.prefix + old + (new + 1) / 2
        operations = 2 * work.clients * (new * (body + 2 * queries * seen) + head)
        read = (body + head) * bits / 8 + cached * (work.prefix + work.clients * old)
        return max(read / machine.read_gb_s, operations / machine.gflop_s) / 1e9

    decodes = (seconds(work.prompt + done, 1) for done in range(work.output - 1))
    counted = work.prompt if work.counts == "prompt_tokens" else work.output
    return work.clients * counted / (seconds(0, work.prompt) + sum(decodes))
