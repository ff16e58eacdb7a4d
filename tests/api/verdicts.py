"""What Core does with each field of the `openai` and `anthropic` packages' types.

An object is named by the field that holds it, and its `type` or `role`. A field is honoured,
ignored because it cannot change an answer here, or refused by name. So is a whole kind of object,
or it is noted: the model is told that it was there. An image is seen by a model that takes images,
as test_images.py checks, and refused by any other.
"""

from typing import NamedTuple


class Fields(NamedTuple):
    honoured: str = ""
    ignored: str = ""
    refused: str = ""


def _each(verdict, prefix, kinds):
    return {f"{prefix}:{kind}": verdict for kind in kinds.split()}


_OPENAI_BOOKKEEPING = """prompt_cache_key prompt_cache_retention safety_identifier service_tier
    user"""
_SAMPLING = "frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop"
_COMMON = "model stream stream_options temperature top_p"
_STREAM_OPTIONS = Fields("include_usage", "include_obfuscation")

CHAT = {
    "": Fields(
        f"""{_COMMON} {_SAMPLING} messages function_call functions max_completion_tokens
        parallel_tool_calls reasoning_effort response_format tool_choice tools top_logprobs""",
        f"{_OPENAI_BOOKKEEPING} metadata prediction prompt_cache_options store verbosity",
        "audio modalities moderation web_search_options",
    ),
    **_each(Fields("content name"), "messages", "developer system user function"),
    "messages:assistant": Fields("content function_call name refusal tool_calls", "", "audio"),
    "messages:tool": Fields("content tool_call_id"),
    "content:text": Fields("text", "prompt_cache_breakpoint"),
    "content:refusal": Fields("refusal"),
    **_each("refused", "content", "input_audio file"),
    "content:image_url": "seen",
    **dict.fromkeys(
        ("tool_calls:function", "tools:function", "tool_choice:function"), Fields("id function")
    ),
    **dict.fromkeys(
        ("tool_calls:custom", "tools:custom", "tool_choice:custom"), Fields("id custom")
    ),
    **dict.fromkeys(
        ("function", "functions", "function_call"),
        Fields("name arguments description parameters strict"),
    ),
    "custom": Fields("name input description format"),
    "format:text": Fields(),
    "format:grammar": Fields("grammar"),
    "grammar": Fields("definition syntax"),
    "tool_choice:allowed_tools": Fields("allowed_tools"),
    "allowed_tools": Fields("mode tools"),
    **_each(Fields("json_schema"), "response_format", "text json_object json_schema"),
    "json_schema": Fields("schema", "name description strict"),
    "stream_options": _STREAM_OPTIONS,
}

COMPLETIONS = {
    "": Fields(f"{_COMMON} {_SAMPLING} prompt echo", "user", "best_of suffix"),
    "stream_options": _STREAM_OPTIONS,
}

_HOSTED = """file_search computer computer_use_preview web_search web_search_preview mcp clock
    code_interpreter programmatic_tool_calling image_generation local_shell shell apply_patch
    video_read"""
_ITEM = "id status caller async"

RESPONSES = {
    "": Fields(
        """model stream temperature top_p input instructions max_output_tokens metadata text tools
        parallel_tool_calls previous_response_id prompt_cache_options reasoning store
        tool_choice""",
        f"""{_OPENAI_BOOKKEEPING} access_programs image max_tool_calls storage_routing
        stream_options""",
        """background background_options context_management conversation include moderation prompt
        top_logprobs truncation""",
    ),
    "input:message": Fields("content role", "id phase status"),
    "input:reasoning": Fields("content summary", "id encrypted_content status"),
    "input:function_call": Fields("arguments call_id name namespace", _ITEM),
    "input:custom_tool_call": Fields("input call_id name namespace", _ITEM),
    **_each(
        Fields("output call_id", f"{_ITEM} name namespace"),
        "input",
        "function_call_output custom_tool_call_output",
    ),
    "input:tool_search_call": Fields("arguments call_id", f"{_ITEM} execution"),
    "input:tool_search_output": Fields("tools call_id", f"{_ITEM} execution"),
    "input:additional_tools": Fields("tools", "id role"),
    "input:item_reference": Fields("id"),
    **_each(
        "refused",
        "input",
        """file_search_call computer_call computer_call_output web_search_call configuration_update
        reasoning_deadline current_time_reminder clock_call clock_call_output compaction
        compaction_trigger image_generation_call code_interpreter_call local_shell_call
        local_shell_call_output shell_call shell_call_output apply_patch_call
        apply_patch_call_output mcp_list_tools mcp_approval_request mcp_approval_response mcp_call
        program program_output video_metadata_call video_metadata_call_output video_read_call
        video_read_call_output""",
    ),
    **dict.fromkeys(
        (
            *("content:input_text", "content:output_text", "content:reasoning_text"),
            *("output:input_text", "summary:summary_text"),
        ),
        Fields("text", "annotations logprobs prompt_cache_breakpoint"),
    ),
    "content:refusal": Fields("refusal"),
    **_each("refused", "content", "input_file input_audio input_video_reference"),
    "content:input_image": "seen",
    **_each("noted", "output", "input_image input_file input_audio"),
    "tools:function": Fields(
        "name description parameters strict defer_loading allowed_callers", "async output_schema"
    ),
    "tools:custom": Fields("name description format defer_loading allowed_callers", "async"),
    "tools:namespace": Fields("name description tools"),
    "tools:tool_search": Fields("description execution parameters"),
    **_each("ignored", "tools", _HOSTED),
    **_each(Fields("schema", "name description strict"), "format", "text json_object json_schema"),
    "format:grammar": Fields("definition syntax"),
    **_each(Fields("name"), "tool_choice", "function custom"),
    "tool_choice:allowed_tools": Fields("mode tools"),
    **_each("refused", "tool_choice", _HOSTED),
    "text": Fields("format", "verbosity"),
    "reasoning": Fields("effort", "context generate_summary summary", "experimental mode"),
    "prompt_cache_options": Fields("", "comparison_response_id mode ttl", "prewarm"),
}

_BLOCK = "cache_control citations"

MESSAGES = {
    "": Fields(
        "max_tokens messages model output_config stop_sequences stream system thinking tool_choice "
        "tools",
        """cache_control diagnostics inference_geo metadata service_tier speed user_profile_id
        workspace_id betas billing_policy context_management fallback_credit_token fallbacks
        server_timeout_minutes""",
        "container compaction mcp_servers resumption thread",
    ),
    **_each(Fields("content"), "messages", "user assistant"),
    "messages:system": Fields("content clear_at output_config"),
    **dict.fromkeys(("content:text", "system:text"), Fields("text", _BLOCK)),
    "content:document": Fields("source context title", _BLOCK),
    "source:text": Fields("data", "media_type"),
    "source:content": Fields("content"),
    **_each("refused", "source", "base64 url file"),
    "content:search_result": Fields("content source title", _BLOCK),
    "content:thinking": Fields("thinking signature"),
    "content:redacted_thinking": Fields("", "data"),
    "content:tool_use": Fields("id input name", "cache_control caller toolset_name"),
    "content:tool_result": Fields(
        "tool_use_id content is_error status", "cache_control toolset_name"
    ),
    "content:tool_reference": Fields("tool_name", "cache_control"),
    "content:image": "seen",
    **_each(
        "refused",
        "content",
        """browser_state server_tool_use web_search_tool_result web_fetch_tool_result
        code_execution_tool_result bash_code_execution_tool_result container_upload
        text_editor_code_execution_tool_result tool_search_tool_result advisor_tool_result
        compaction fallback mcp_tool_listing mcp_tool_result mcp_tool_use tool_addition
        tool_removal""",
    ),
    "output_config": Fields("effort format", "task_budget"),
    "format:json_schema": Fields("schema"),
    **_each(
        Fields("budget_tokens display", "block_binding"),
        "thinking",
        "enabled disabled adaptive between_tools",
    ),
    **_each(Fields("name disable_parallel_tool_use"), "tool_choice", "auto any tool none"),
    "tools:custom": Fields(
        "input_schema name allowed_callers defer_loading description input_examples strict",
        "cache_control eager_input_streaming",
    ),
    "input_schema:object": Fields("properties required"),
    **_each(
        "ignored",
        "tools",
        "advisor code_execution web_search web_fetch tool_search_tool_bm25 tool_search_tool_regex",
    ),
    **_each(
        "refused",
        "tools",
        "bash browser_toolset computer computer_toolset mcp_toolset memory text_editor wait",
    ),
}

LEFT_OUT = {
    "ChatCompletion": "metadata moderation service_tier system_fingerprint",
    "ChatCompletionChunk": "moderation obfuscation service_tier system_fingerprint usage",
    "ChatCompletionMessage": "annotations audio refusal",
    "ChoiceDelta": "audio refusal",
    "Completion": "system_fingerprint",
    "CompletionTokensDetails": "audio_tokens text_tokens",
    "Delta": "container stop_details",
    "InputTokensDetails": "cache_write_tokens_details",
    "Message": "container diagnostics stop_details",
    "MessageDeltaUsage": "server_tool_use",
    "Model": "shutdown_date",
    "ModelInfo": "capabilities deprecated_at line retires_at",
    "PromptTokensDetails": "audio_tokens cache_write_tokens image_tokens text_tokens",
    "Reasoning": "context experimental generate_summary mode summary",
    "Response": """access_programs background conversation image input_transformations
        max_tool_calls moderation prompt prompt_cache_diagnostics prompt_cache_key
        prompt_cache_options prompt_cache_retention safety_identifier service_tier
        text tool_usage top_logprobs truncation user""",
    "ResponseCustomToolCall": "async_ caller",
    "ResponseFunctionToolCall": "async_ caller namespace",
    "ResponseOutputMessage": "phase",
    "ResponseReasoningItem": "encrypted_content",
    "TextBlock": "citations",
    "ToolUseBlock": "caller toolset_name",
    "Usage": "cache_creation inference_geo server_tool_use service_tier speed",
}
"""The optional fields that the responses of an ordinary request lack, by class."""
