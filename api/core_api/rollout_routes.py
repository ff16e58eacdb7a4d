"""The routes for a training loop. They exist only with --server-dev-mode."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Response
from pydantic import BaseModel, ConfigDict

from core.errors import CoreError, EngineDeadError, InvalidRequestError
from core_api.errors import ApiError
from core_api.http_response import json_response
from core_api.service import Service

_UpdateMode = Literal["wait", "abort"]


class UpdateRequest(BaseModel):
    """The body of /update_weights_from_disk, whose name and first field are SGLang's."""

    model_config = ConfigDict(extra="forbid")

    model_path: str
    partial: bool = False
    mode: _UpdateMode = "wait"


class ReloadArguments(BaseModel):
    """The arguments of vLLM's `reload_weights`."""

    model_config = ConfigDict(extra="forbid")

    weights_path: str | None = None
    is_checkpoint_format: Literal[True] = True


class RpcRequest(BaseModel):
    """The body of vLLM's /collective_rpc. Core runs no method by name but this one."""

    method: Literal["reload_weights"]
    args: tuple[()] = ()
    kwargs: ReloadArguments = ReloadArguments()


@contextmanager
def _reporting_shortage() -> Iterator[None]:
    """A rank that lacks memory or disk space says so, and the call may be tried again."""
    try:
        yield
    except (InvalidRequestError, EngineDeadError):
        raise
    except CoreError as error:
        raise ApiError(503, str(error)) from None


def add_rollout_routes(app: FastAPI, service: Service) -> None:
    llm, updated = service.llm, False

    async def update(path: str, partial: bool = False, mode: _UpdateMode = "wait") -> int:
        nonlocal updated
        with _reporting_shortage():
            version = await llm.update_weights(path, partial=partial, mode=mode)
        updated = True
        return version

    def status() -> Response:
        return json_response({"status": "sleeping" if llm.is_sleeping() else "awake"})

    @app.post("/sleep")
    async def sleep(level: int = 1, mode: Literal["abort", "wait", "keep"] = "abort") -> Response:
        with _reporting_shortage():
            await llm.sleep(level, mode)
        return status()

    @app.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        with _reporting_shortage():
            await llm.wake_up(tags)
        return status()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": llm.is_sleeping()})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        return json_response({"success": await llm.reset_prefix_cache()})

    @app.post("/update_weights_from_disk")
    async def update_weights(body: UpdateRequest) -> Response:
        version = await update(body.model_path, body.partial, body.mode)
        return json_response({"success": True, "weight_version": version})

    @app.post("/collective_rpc")
    async def collective_rpc(body: RpcRequest) -> Response:
        path = body.kwargs.weights_path or llm.model_name
        if body.kwargs.weights_path or os.path.isdir(path):  # noqa: PTH112
            await update(path)
        elif updated:
            raise ApiError(400, f"{path} is no folder to reload. Pass kwargs.weights_path.")
        # Otherwise it serves a hub model's own files, which cannot have changed.
        return json_response({"results": [None]})
