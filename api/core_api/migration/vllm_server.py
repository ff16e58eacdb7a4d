"""vLLM's flags for the HTTP server, its logs and its metrics."""

from core_api.migration import values
from core_api.migration.verdicts import accepted, amended, mapped, refused, same

ROWS = (
    same(
        "host port api-key served-model-name enable-auto-tool-choice allow-credentials "
        "allowed-origins allowed-methods allowed-headers ssl-keyfile ssl-certfile ssl-ca-certs "
        "ssl-cert-reqs shutdown-timeout otlp-traces-endpoint"
    ),
    amended(
        "log-level=", "`CRITICAL` is `error`.", values.renaming("log_level", {"CRITICAL": "error"})
    ),
    mapped(
        "disable-log-stats",
        "The same for the server. `LLM` logs no statistics in any case.",
        "disable_log_stats",
    ),
    mapped(
        "disable-uvicorn-access-log", "It is --no-access-log.", lambda on: {"access_log": not on}
    ),
    mapped("max-num-queued-reqs=", "It is --max-queue-length.", "max_queue_length"),
    mapped("max-num-queued-tokens=", "It is --max-queued-tokens.", "max_queued_tokens"),
    accepted(
        "enable-log-requests disable-log-requests enable-log-outputs enable-log-deltas "
        "max-log-len= disable-access-log-for-endpoints=",
        "Prompts and outputs are never logged. --no-access-log drops the line for each request.",
    ),
    accepted(
        "uvicorn-log-level= logging-config= log-config-file= log-error-stack "
        "aggregate-engine-logging enable-logging-iteration-details jit-monitor-mode= "
        "jit-monitor-verbose fail-on-environ-validation",
        "Logs are set by --log-level and --log-format.",
    ),
    accepted(
        "show-hidden-metrics-for-version= collect-detailed-traces=... kv-cache-metrics "
        "kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics "
        "enable-server-load-tracking",
        "/metrics and the traces have one fixed set of measurements.",
    ),
    accepted("enable-prompt-tokens-details", "Usage always has the number of cached tokens."),
    accepted("exclude-tools-when-tool-choice-none", "Such a request's tools are never shown."),
    accepted("enable-request-id-headers", "Every response has an x-request-id."),
    accepted("sse-keep-alive-interval=", "An idle stream always gets keep-alive comments."),
    accepted("api-server-count/-asc= renderer-num-workers=", "One process serves HTTP."),
    accepted(
        "disable-fastapi-docs enable-offline-docs", "There are no pages of API documentation."
    ),
    accepted(
        "h11-max-incomplete-event-size= h11-max-header-count=",
        "Core does not parse HTTP with h11. Bodies are limited by --max-body-bytes.",
    ),
    accepted(
        "cohere-is-reasoning-model cohere-format=",
        "It applies only to Cohere's API, which Core does not have.",
    ),
    refused(
        "enable-per-request-metrics per-request-spec-decode-metrics=",
        "Responses have no timings. The access log and the traces have each request's.",
    ),
    refused("enable-force-include-usage", "Send stream_options.include_usage with the request."),
    refused("return-tokens-as-token-ids", "Send return_tokens_as_token_ids with the request."),
    refused("trust-request-chat-template", "Requests cannot bring templates. Use --chat-template."),
    refused("response-role=", "The model always answers as `assistant`.", "assistant"),
    refused("tool-strict-level=", "Mark a tool as `strict` in the request.", "auto"),
    refused("tool-server=", "Core runs no tools itself. Have the client run them."),
    refused("anthropic-disabled-thinking-effort=", "Send the effort with the request.", "auto"),
    refused("fingerprint-mode= fingerprint-value=", "Responses have no fingerprint. Drop it."),
    refused(
        "enable-tokenizer-info-endpoint tokens-only enable-scale-out",
        "Core lacks these routes. It has /tokenize, and /v1/completions takes token ids.",
    ),
    refused("grpc grpc-port=", "Core serves only HTTP."),
    refused("uds=", "Core listens only on TCP. Use --host and --port."),
    refused("root-path=", "Routes are served at the root. Have the proxy remove its prefix."),
    refused("middleware=", "Core loads no middleware. Put a proxy in front of it."),
    refused(
        "enable-ssl-refresh ssl-ciphers=",
        "Certificates are read once, and ciphers are Python's defaults. End TLS at a proxy.",
    ),
)
