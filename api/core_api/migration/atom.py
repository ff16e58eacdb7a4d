"""The flags of ATOM's server that vLLM does not have."""

from core_api.migration import values
from core_api.migration.verdicts import accepted, mapped, refused, same
from core_api.migration.vllm_engine import KERNELS, NO_BALANCING

ROWS = (
    same("enable-dp-attention"),
    mapped("server-port=", "It is --port. ATOM's own --port is an internal one.", "port"),
    *(
        mapped(
            f"{key.replace('_', '-')}=",
            f"It is `{key}` of --speculative-config.",
            values.in_object("speculative_config", key),
        )
        for key in ("method", "num_speculative_tokens")
    ),
    mapped("load-dummy=?", "It is --load-format dummy.", lambda _: {"load_format": "dummy"}),
    mapped("cudagraph-mode=", "NONE is --enforce-eager. Other modes are alike.", values.graph_mode),
    mapped(
        "online-quant-config=",
        "A `global_quant_config` of ptpc_fp8 is -q fp8, and one of mxfp4 is -q mxfp4.",
        values.online_quantization,
    ),
    accepted("level=", "Core does not use torch.compile."),
    accepted("attn-prefill-chunk-size=", KERNELS),
    accepted("index-cache-dtype=", "The indexer's cache follows --kv-cache-dtype."),
    accepted("dp-load-balance=", "Requests go by each replica's load and cached prefixes."),
    accepted("enable-tbo=? dcp-config=", "Core has one way to divide a step among ranks."),
    accepted("eplb-enable", NO_BALANCING),
    accepted("state-checkpoint-interval-tokens=", "Core places state checkpoints itself."),
    accepted("scheduler-delay-factor=", "The scheduler never holds a prompt back."),
    accepted("timeout-keep-alive=", "An idle connection is kept for a fixed time."),
    mapped(
        "draft-model=",
        "It is `model` of --speculative-config.",
        values.in_object("speculative_config", "model"),
    ),
    refused(
        "dspark-config=", 'DSpark drafters are not supported. Use "method": "mtp" or "dflash".'
    ),
    refused(
        "fake-eplb spec-decode-acceptance-length= spec-decode-acceptance-rate=",
        "Core does not fake routing or acceptance. Measure with `core bench serve`.",
    ),
    refused(
        "enable-rapidserve disagg-prefill-max-num-seqs= disagg-constrained",
        "Run prefill and decode as separate servers, with --kv-transfer-config.",
    ),
    refused(
        "torch-profiler-dir= mark-trace",
        "There is no built-in profiler. `core bench kernels` times a model's kernels.",
    ),
    refused("request-log=", "Prompts and outputs are never logged. There is an access log."),
)
