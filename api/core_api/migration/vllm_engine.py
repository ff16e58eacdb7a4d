"""vLLM's flags that say how a model is run: ranks, the cache, scheduling and kernels."""

from core_api.migration import values
from core_api.migration.verdicts import accepted, amended, mapped, refused, same

SEVERAL_HOSTS = (
    "For several hosts, start one `core serve` with --distributed-executor-backend ray, or one on "
    "each host under torchrun."
)
KERNELS = "Core chooses each kernel by trial. `core kernels` shows them, and --kernel overrides."
GRAPHS = "Core captures a graph for each size of decode batch, up to --max-num-seqs."
NO_BALANCING = "Experts stay where they were loaded, which changes only the speed."

ROWS = (
    same(
        "tensor-parallel-size pipeline-parallel-size data-parallel-size block-size "
        "gpu-memory-utilization kv-cache-memory-bytes num-gpu-blocks-override "
        "enable-prefix-caching max-num-batched-tokens max-num-seqs async-scheduling"
    ),
    amended(
        "enable-expert-parallel/-ep",
        "With -dp, each replica is a whole copy if that fits. Otherwise, as in vLLM, they share "
        "the experts: --enable-dp-attention.",
        values.renaming("enable_expert_parallel", {}),
    ),
    amended(
        "distributed-executor-backend=",
        "`uni` is the default, and `external_launcher` is `torchrun`.",
        values.renaming(
            "distributed_executor_backend", {"uni": None, "external_launcher": "torchrun"}
        ),
    ),
    amended(
        "kv-cache-dtype=",
        "`fp8_ds_mla` is `fp8`. Other quantised caches are refused.",
        values.renaming("kv_cache_dtype", {"fp8_ds_mla": "fp8"}),
    ),
    mapped("tensor-parallel=", "It is short for --tensor-parallel-size.", "tensor_parallel_size"),
    mapped(
        "data-parallel-backend/-dpb=",
        "`ray` is --distributed-executor-backend ray.",
        lambda value: {} if value == "mp" else {"distributed_executor_backend": value},
    ),
    mapped(
        "device-memory-utilization=", "It is --gpu-memory-utilization.", "gpu_memory_utilization"
    ),
    mapped("max-num-active-seqs=", "It is --max-num-seqs.", "max_num_seqs"),
    mapped(
        "compilation-config/-cc=",
        "Core does not use torch.compile. A `cudagraph_mode` of NONE is --enforce-eager.",
        values.compilation_config,
    ),
    accepted("optimization-level/-O= performance-mode=", "Core does not use torch.compile."),
    accepted(
        "cudagraph-capture-sizes=... cuda-graph-sizes=... max-cudagraph-capture-size= "
        "max-seq-len-to-capture=",
        GRAPHS,
    ),
    accepted(
        "attention-backend= attention-config/-ac= moe-backend= linear-backend= mamba-backend= "
        "mamba-ssu-algorithm= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= "
        "sparse-indexer-topk-backend= kernel-config= ir-op-priority= enable-flashinfer-autotune "
        "disable-cascade-attn use-replayssm replayssm-buffer-len= kv-sharing-fast-prefill "
        "disable-custom-all-reduce all2all-backend=?",
        KERNELS,
    ),
    accepted(
        "enable-chunked-prefill max-num-scheduled-tokens= long-prefill-token-threshold= "
        "long-prefill-token-threshold-adaptive max-num-partial-prefills= "
        "max-long-partial-prefills=",
        "Prompts are always chunked to --max-num-batched-tokens, and long ones share each step.",
    ),
    accepted("scheduling-policy=", "Requests run by `priority`, and then in order of arrival."),
    accepted(
        "scheduler-reserve-full-isl watermark= prefill-schedule-interval= num-scheduler-steps= "
        "stream-interval= use-v2-block-manager",
        "The scheduler has one policy, and streams each step's tokens.",
    ),
    accepted(
        "swap-space= preemption-mode=",
        "A preempted request is recomputed, unless --kv-offloading-size keeps its pages.",
    ),
    accepted(
        "prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= "
        "mamba-cache-mode= mamba-block-size= enable-mamba-shared-prefix-checkpoint "
        "swa-bounded-replay disable-hybrid-kv-cache-manager",
        "Prefix caching covers windows and recurrent state without tuning.",
    ),
    accepted(
        "mamba-cache-dtype= mamba-ssm-cache-dtype= enable-mamba-cache-stochastic-rounding "
        "mamba-cache-philox-rounds=",
        "A recurrence's state is always fp32.",
    ),
    accepted(
        "decode-context-parallel-size/-dcp= dcp-comm-backend= dcp-q-replicate "
        "dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=",
        "A request's cache is not split by position. --enable-dp-attention also avoids copies.",
    ),
    accepted(
        "enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= "
        "enable-hc-sp enable-batch-sharded-sampling dp-sync-interval= "
        "disable-nccl-for-dp-synchronization",
        "Core has one way to divide a step among ranks.",
    ),
    accepted("enable-eplb eplb-config= expert-placement-strategy=", NO_BALANCING),
    accepted(
        "distributed-timeout-seconds= cpu-distributed-timeout-seconds= enable-fault-tolerance "
        "fault-tolerance-config=",
        "Failed and stuck ranks are always restarted. See --step-timeout and --load-timeout.",
    ),
    accepted(
        "numa-bind numa-bind-nodes=... numa-bind-cpus=...",
        "Each rank is placed near its own device.",
    ),
    accepted("enable-cumem-allocator", "Core uses torch's own allocator."),
    refused("nnodes/-n=", SEVERAL_HOSTS, "1"),
    refused(
        "node-rank/-r= master-addr= master-port= headless data-parallel-size-local/-dpl= "
        "data-parallel-start-rank/-dpr= data-parallel-address/-dpa= data-parallel-rpc-port/-dpp=",
        SEVERAL_HOSTS,
    ),
    refused(
        "data-parallel-hybrid-lb/-dph data-parallel-external-lb/-dpe "
        "data-parallel-multi-port-external-lb/-dpm data-parallel-supervisor-port= "
        "dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= "
        "dp-supervisor-probe-failure-threshold=",
        "Core balances its own replicas. For a balancer of yours, start separate servers.",
    ),
    refused(
        "data-parallel-rank/-dpn=",
        "One server runs all of its replicas. For a balancer of yours, start separate servers.",
        off=False,
    ),
    refused("prefill-context-parallel-size/-pcp=", "Use -tp or -pp for more devices.", "1"),
    refused(
        "enable-elastic-ep elastic-ep-max-dp-size=",
        "The number of ranks is fixed. Restart with another -dp.",
    ),
    refused(
        "device-ids=",
        "Choose devices with the vendor's variable, such as CUDA_VISIBLE_DEVICES.",
        off=False,
    ),
    refused("device=", "Use --platform.", "auto"),
    refused("additional-config=", "A plugin's settings have flags of their own. See --help."),
    refused("kv-cache-dtype-skip-layers=...", "--kv-cache-dtype applies to every layer. Drop one."),
    same("kv-transfer-config"),
    refused("kv-events-config=", "Cache events are not published. Route by prefix or by load."),
    same("kv-offloading-size"),
    refused(
        "kv-offloading-backend=",
        "Offloading is built in. Drop this flag, and add --kv-offloading-dir for a disk tier.",
        "native",
    ),
    refused(
        "cpu-offload-gb= cpu-offload-params=... offload-backend= offload-group-size= "
        "offload-num-in-group= offload-prefetch-step= offload-params=...",
        "Offloading weights is not supported. Use -q, -tp or -pp: `core plan` says which fits.",
    ),
    same("enable-sleep-mode"),
    refused(
        "sleep-mode-offload-cudagraph sleep-preserve-parameter-names=... enable-nccl-comm-suspend",
        "Sleeping releases the matrices and the KV cache, and keeps all else. Drop the flag.",
    ),
    refused(
        "weight-transfer-config=",
        "Weights arrive through update_weights() or /update_weights_from_disk, not NCCL or IPC.",
    ),
    refused(
        "profiler-config= ray-workers-use-nsight enable-layerwise-nvtx-tracing",
        "There is no built-in profiler. `core bench kernels` times a model's kernels.",
    ),
)
