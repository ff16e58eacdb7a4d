"""vLLM's routes that load and unload LoRA adapters."""

from typing import Annotated

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from core import LoRARequest
from core_api.errors import ApiError
from core_api.protocols.fields import RequestModel
from core_api.service import Service
from core_api.settings import ServeSettings


class UnloadAdapterRequest(RequestModel):
    """The body of /v1/unload_lora_adapter."""

    lora_name: Annotated[str, Field(min_length=1)]


class LoadAdapterRequest(UnloadAdapterRequest):
    """The body of /v1/load_lora_adapter."""

    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


def add_lora_routes(app: FastAPI, service: Service, settings: ServeSettings) -> None:
    def check_allowed() -> None:
        if not (settings.enable_lora and settings.allow_runtime_lora_updating):
            flags = "--enable-lora and --allow-runtime-lora-updating"
            raise ApiError(
                404, f"Adapters cannot change while this server runs. Start with {flags}."
            )

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: LoadAdapterRequest) -> Response:
        check_allowed()
        name, path = request.lora_name, request.lora_path
        if name in service.names:
            raise ApiError(400, f"{name!r} is the base model's name. Choose another.", "lora_name")
        await service.llm.add_lora(LoRARequest(name, 1, path, load_inplace=request.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: UnloadAdapterRequest) -> Response:
        check_allowed()
        if not await service.llm.remove_lora(name := request.lora_name):
            message = f"No adapter named {name[:200]!r} is loaded. /v1/models lists those that are."
            raise ApiError(404, message, "lora_name", "model_not_found")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
