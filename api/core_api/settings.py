"""The settings of `core serve` and `core run-batch`."""

import json
import os
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from core.settings import Count, EngineSettings, ExpandedPath, Listed

_LORA_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def _json_list(value: Any) -> Any:
    """Also accept one JSON array, as vLLM does."""
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) == 1 and isinstance(items[0], str) and items[0].startswith("["):
        return json.loads(items[0])
    return items


def _zero_or_count(value: Any) -> int:
    return 0 if str(value) == "0" else TypeAdapter(Count).validate_python(value)


def _usable_keys(keys: list[str]) -> list[str]:
    if not all(key and key == key.strip() and key.isascii() and key.isprintable() for key in keys):
        raise ValueError("should be printable ASCII, not empty, and with no space at either end")
    return keys


StringList = Annotated[list[str], BeforeValidator(_json_list)]


class ServiceSettings(EngineSettings):
    """The settings that the server and batches share: model names, and limits on a request."""

    help_groups: ClassVar[dict[str, tuple[str, ...]]] = {
        "common options": ("served_model_name",),
        "prompts and answers": ("enable_auto_tool_choice",),
        "limits on requests": (
            *("max_body_bytes", "max_json_depth", "max_json_values", "max_json_objects"),
            *("max_choices", "max_stops", "max_stop_length", "max_schema_bytes"),
            *("max_repeated_tokens", "max_response_logprobs", "max_tokenize_chars"),
        ),
    }

    served_model_name: Annotated[list[str], Listed] = []
    """The names that requests may give as their model. Default: the model's own."""

    enable_auto_tool_choice: bool = True
    """Let the model decide whether to call a tool, if its syntax is known."""

    max_body_bytes: Count = 32 << 20
    """The largest request."""

    max_json_depth: Annotated[Count, Field(le=200)] = 100
    """How deeply a request's arrays and objects may nest."""

    max_json_values: Count = 2_000_000
    """The most values, such as token ids, in a request."""

    max_json_objects: Count = 50_000
    """The most objects, such as messages, in a request."""

    max_choices: Count = 2048
    """The most choices in a request: its prompts times n."""

    max_stops: Count = 256
    """The most stop strings in a request."""

    max_stop_length: Count = 1024
    """The most characters in a stop string."""

    max_schema_bytes: Count = 512 << 10
    """The largest JSON schema, regular expression or grammar, or set of enforced tools."""

    max_response_logprobs: Count = 4_000_000
    """The most logprobs and alternatives in a request's prompts, or in an unstreamed answer."""

    max_repeated_tokens: Count = 4_000_000
    """The most prompt tokens and logprobs that a response repeats for choices beyond the first."""

    max_tokenize_chars: Count = 4_000_000
    """The longest text that may be tokenised or counted, whatever the context length."""

    @model_validator(mode="after")
    def _check_adapter_names(self) -> Self:
        for name, _, _ in (module.partition("=") for module in self.lora_modules):
            if name in (self.served_model_name or (self.model,)):
                raise ValueError(f"--lora-modules: {name!r} is the base model's name. Rename it.")
        return self


class ServeSettings(ServiceSettings):
    """The settings of `core serve`."""

    help_groups: ClassVar[dict[str, tuple[str, ...]]] = {
        "common options": ("host", "port", "api_key", "ui"),
        "limits on requests": (
            *("max_queue_length", "max_queued_tokens", "max_open_image_bytes"),
            "request_read_timeout",
        ),
        "prompts and answers": ("max_stored_response_bytes",),
        "failures": ("shutdown_timeout",),
        "LoRA adapters": ("allow_runtime_lora_updating",),
        "logs": ("disable_log_stats", "access_log", "otlp_traces_endpoint"),
        "RL rollouts": ("server_dev_mode",),
        "CORS and TLS": (
            *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
            *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
        ),
    }

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every interface."""

    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. 0 takes any that is free."""

    api_key: Annotated[list[str], Listed, AfterValidator(_usable_keys)] = Field(
        default_factory=lambda: [key] if (key := os.environ.get("VLLM_API_KEY")) else [], repr=False
    )
    """Every route but /health, /ready and the page's static files then needs one of these keys.
    Default: VLLM_API_KEY."""

    ui: bool = True
    """Serve a page at /, with a chat and a live view of the engine."""

    server_dev_mode: bool = Field(
        default_factory=lambda: os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    )
    """Serve /sleep, /wake_up, /reset_prefix_cache and the routes that replace the weights, to
    anyone who may send a request. Default: on if VLLM_SERVER_DEV_MODE is 1."""

    allowed_origins: StringList = []
    """Turns CORS on, for web pages from these origins. * is any."""

    allowed_methods: StringList = ["*"]
    """The methods that CORS allows."""

    allowed_headers: StringList = ["*"]
    """The request headers that CORS allows."""

    allow_credentials: bool = False
    """Whether CORS allows cookies."""

    ssl_certfile: ExpandedPath | None = None
    """Serve HTTPS with this PEM certificate chain."""

    ssl_keyfile: ExpandedPath | None = None
    """The certificate's private key, unencrypted, if it is not in the same file."""

    ssl_ca_certs: ExpandedPath | None = None
    """The authorities that clients' certificates must come from."""

    ssl_cert_reqs: int = Field(default=0, ge=0, le=2)
    """A client's certificate is not asked for (0), checked if given (1), or required (2)."""

    max_queue_length: Count = 8192
    """The most choices that may wait to run. A request beyond that gets 429."""

    max_queued_tokens: Count = 16_000_000
    """The most prompt tokens that may wait to run. A request beyond that gets 429."""

    max_open_image_bytes: Count = 4 << 30
    """The memory for the resized images of all open requests. A request beyond that gets 429."""

    request_read_timeout: float = Field(default=30, gt=0)
    """The seconds that a client gets to send its headers, and then each MiB of its body."""

    max_stored_response_bytes: Annotated[int, BeforeValidator(_zero_or_count), Field(ge=0)] = (
        256 << 20
    )
    """The memory for responses that `previous_response_id` can continue. 0 stores none."""

    allow_runtime_lora_updating: bool = Field(
        default_factory=lambda: os.environ.get(_LORA_UPDATING, "").strip().lower() in ("1", "true")
    )
    """Let any client load adapters from this host's folders or the hub, and unload them. Default:
    VLLM_ALLOW_RUNTIME_LORA_UPDATING."""

    shutdown_timeout: float = Field(default=25, ge=0)
    """The seconds that open requests get to finish, after SIGTERM or Ctrl-C."""

    disable_log_stats: bool = False
    """Do not log throughput every ten seconds."""

    access_log: bool = True
    """Log a line for each request. Refused and failed requests are logged in any case."""

    otlp_traces_endpoint: str | None = None
    """Send an OpenTelemetry span for each request to this collector. It needs the `otel` extra."""

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ValueError("TLS needs a certificate. Add --ssl-certfile.")
        if bool(self.ssl_cert_reqs) != bool(self.ssl_ca_certs):
            raise ValueError(
                "Checking clients' certificates takes --ssl-ca-certs and --ssl-cert-reqs 1 or 2."
            )
        return self


class BatchSettings(ServiceSettings):
    """The settings of `core run-batch`."""

    short_flags: ClassVar[dict[str, str]] = EngineSettings.short_flags | {
        "input_file": "-i",
        "output_file": "-o",
    }

    input_file: ExpandedPath
    """Requests in OpenAI's batch format, one JSON object to a line."""

    output_file: ExpandedPath
    """The results file. Requests that it already has results for are not run again."""

    overwrite: bool = False
    """Discard whatever the output file holds."""
