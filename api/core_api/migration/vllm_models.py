"""vLLM's flags that say what is served: the model, its files, its prompts and its drafts."""

from core_api.migration import values
from core_api.migration.verdicts import accepted, amended, mapped, refused, same


def _task(task: object) -> dict[str, object]:
    if task in ("embed", "embedding", "classify"):
        return {"convert": "classify" if task == "classify" else "embed"}
    return {"runner": "pooling" if task == "score" else task}


ROWS = (
    same(
        "model tokenizer revision tokenizer-revision download-dir trust-remote-code dtype seed "
        "max-model-len quantization enforce-eager max-logprobs skip-tokenizer-init hf-overrides "
        "override-generation-config model-impl language-model-only reasoning-parser "
        "tool-call-parser chat-template default-chat-template-kwargs config "
        "runner convert pooler-config"
    ),
    amended(
        "load-format=",
        "Core finds the kind of weights itself, so other loaders' names mean `auto`.",
        values.load_format,
    ),
    amended(
        "generation-config=",
        "It takes `auto` or `vllm`. For a folder, use --override-generation-config.",
        values.generation_config,
    ),
    amended(
        "speculative-config/-sc=",
        "Core has [five methods](speculation.md), and passes over keys that only tune a drafter.",
        values.speculative_config,
    ),
    *(
        mapped(
            f"{flag}=",
            f"It is `{key}` of --speculative-config.",
            values.in_object("speculative_config", key),
        )
        for flag, key in (
            ("spec-method", "method"),
            ("spec-model", "model"),
            ("spec-tokens", "num_speculative_tokens"),
        )
    ),
    mapped(
        "rope-scaling=",
        "It is `rope_scaling` of --hf-overrides.",
        values.in_object("hf_overrides", "rope_scaling", parsed=True),
    ),
    mapped("rope-theta=", "It is `rope_theta` of --hf-overrides.", values.rope_theta),
    mapped(
        "structured-outputs-config=",
        "Grammars always run on llguidance. Its `reasoning_parser` is --reasoning-parser.",
        values.structured_outputs_config,
    ),
    mapped(
        "reasoning-config=",
        "Its `reasoning_parser` is --reasoning-parser, which also sets the markers.",
        values.reasoning_config,
    ),
    same("limit-mm-per-prompt allowed-media-domains mm-processor-kwargs"),
    accepted("code-revision=", "Core never runs a checkpoint's code."),
    accepted("guided-decoding-backend=", "Grammars always run on llguidance."),
    accepted("enable-reasoning", "Reasoning is parsed whenever the model has a parser."),
    accepted("allow-deprecated-quantization", "No format is deprecated."),
    accepted("use-fp64-gumbel", "The sampler has one way to draw its noise."),
    accepted(
        "safetensors-load-strategy= safetensors-prefetch-num-threads= use-tqdm-on-load "
        "safetensors-prefetch-block-size= model-loader-extra-config= pt-load-map-location= "
        "ignore-patterns=... max-parallel-loading-workers= enable-ep-weight-filter",
        "Each rank reads only its own weights, ahead of need, and only those files are fetched.",
    ),
    refused(
        "tokenizer-mode=",
        "Core uses the model's tokenizer.json and chat template. Drop it.",
        "auto hf slow deepseek_v32 deepseek_v4",
    ),
    refused(
        "chat-template-content-format=",
        "Core learns from the template whether it takes text or parts. Drop it.",
        "auto string",
    ),
    refused("config-format=", "Core reads config.json. Drop it.", "auto hf"),
    refused("hf-config-path=", "Change the config with --hf-overrides."),
    refused("hf-token=?", "Set the variable HF_TOKEN, which `ps` does not show.", "true"),
    refused("quantization-config=", "Choose one format for the model with -q."),
    refused("calculate-kv-scales", "An fp8 cache uses the checkpoint's scales. Drop it."),
    refused("disable-sliding-window", "A model keeps its window. Lower --max-model-len instead."),
    refused("logprobs-mode=", "Logprobs are always the model's own. Drop it.", "raw_logprobs"),
    refused(
        "model-class-overrides= logits-processors=... io-processor-plugin= "
        "reasoning-parser-plugin= tool-parser-plugin= worker-extension-cls= scheduler-cls=",
        "Core cannot run code written for vLLM. `core plugins` lists the models, parsers and "
        "logits processors that it has, and a plugin can add more.",
    ),
    refused("worker-cls=", "A platform plugin takes a worker's place. See --platform.", "auto"),
    mapped("task=", "It is --runner, or for `embed` and `classify`, --convert.", _task),
    mapped("override-pooler-config=", "It is --pooler-config.", "pooler_config"),
    accepted("enable-flash-late-interaction", "Core has no late-interaction models."),
    same(
        "enable-lora lora-modules max-loras max-lora-rank max-cpu-loras lora-dtype "
        "lora-target-modules"
    ),
    accepted(
        "fully-sharded-loras specialize-active-lora enable-mixed-moe-lora-format",
        "Adapters are sharded as their layers are, one graph serves any of them, and experts' "
        "adapters are read in either layout.",
    ),
    refused(
        "enable-tower-connector-lora default-mm-loras= enable-moe-shared-loras "
        "max-lora-cls-labels=",
        "An adapter may change only a language model's projections, with factors for each expert. "
        "Merge any other into the model, and serve that.",
    ),
    accepted(
        "mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm= mm-tensor-ipc= "
        "mm-shm-cache-max-object-size-mb= mm-processor-device= mm-ipc-gpu-memory-gb= "
        "mm-device-do-normalize enable-shm-tensor-arena",
        "The front end resizes and keeps recent images, and the device normalises them.",
    ),
    accepted(
        "mm-encoder-tp-mode= mm-encoder-attn-backend= skip-mm-profiling disable-chunked-mm-input",
        "Each rank runs the whole vision tower, and a chunk ends only where the model allows.",
    ),
    accepted("interleave-mm-strings", "An image always keeps its place among a message's text."),
    refused("allowed-local-media-path=", "The server reads no images from files. Send data URLs."),
    refused(
        "media-io-kwargs= video-pruning-rate= video-pruning-method=",
        "Audio and video are not supported, and transparency is always white. Drop it.",
    ),
    refused(
        "enable-mm-embeds trust-request-mm-kwargs",
        "A request gives only images. The server encodes them, by --mm-processor-kwargs.",
    ),
    refused(
        "mm-encoder-only ec-transfer-config= ec-manager-config= mm-encoder-attn-dtype= "
        "mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= "
        "mm-encoder-fp8-scale-save-margin=",
        "The vision tower runs beside its decoder, and in the same precision. Drop it.",
    ),
    refused("enable-prompt-embeds", "A prompt is text or token ids. Embeddings are not supported."),
    refused(
        "enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config=",
        "Core returns only tokens and their logprobs.",
    ),
    refused(
        "diffusion-config/-dc= engram-config=",
        "Core does not serve the models that it is for.",
    ),
    refused("watermark-config=", "Text is not watermarked. A logits processor could do that."),
)
