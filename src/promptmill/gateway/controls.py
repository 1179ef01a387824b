"""vLLM's control routes, with its paths, arguments and replies, acting on every worker of the pool."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from promptmill.client.lora import LoRARequest
from promptmill.protocol.messages import PauseMode

from .backend import Backend, TheBackend
from .errors import ApiError
from .json_checks import Json


async def _check_allowed(backend: TheBackend) -> None:
    """The broker cannot check this, since the controls reach it under the gateway's own key."""
    if backend.tenant is not None:
        raise ApiError("controlling the pool takes an admin's token", "forbidden")
    if not (backend.settings.key or backend.settings.allow_controls):
        raise ApiError("on a pool without keys, the controls need the gateway's --allow-controls", "forbidden")


async def _chosen_models(backend: TheBackend, model: str | None = None) -> list[str | None]:
    """Every model, unless the query names one. In a pool with none, the control itself says what is missing."""
    return [model] if model else [each["name"] for each in (await backend.overview())["models"]] or [None]


router = APIRouter(dependencies=[Depends(_check_allowed)])
Models = Annotated[list[str | None], Depends(_chosen_models)]


class LoadAdapter(BaseModel):
    lora_name: str = Field(min_length=1)
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapter(BaseModel):
    lora_name: str = Field(min_length=1)


class ReloadWeights(BaseModel):
    path: str = Field(min_length=1)
    version: str = Field(min_length=1)
    mode: PauseMode = "wait"


@router.post("/pause")
async def pause(
    backend: TheBackend,
    models: Models,
    mode: PauseMode = "abort",
    clear_cache: bool = True,
    wait_for_inflight_requests: bool = False,
) -> Json:
    for model in models:
        await backend.controls.pause_generation(
            mode=mode, wait_for_inflight_requests=wait_for_inflight_requests, clear_cache=clear_cache, model=model
        )
    return {"status": "paused"}


@router.post("/resume")
async def resume(backend: TheBackend, models: Models) -> Json:
    for model in models:
        await backend.controls.resume_generation(model=model)
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(backend: TheBackend, models: Models) -> Json:
    return {"is_paused": all([await backend.controls.is_paused(model=model) for model in models])}


@router.post("/sleep")
async def sleep(
    backend: TheBackend, models: Models, level: Annotated[int, Query(ge=0, le=2)] = 1, mode: PauseMode = "abort"
) -> Json:
    for model in models:
        await backend.controls.sleep(level, mode, model=model)
    return {"status": "sleeping", "level": level}


@router.post("/wake_up")
async def wake_up(
    backend: TheBackend,
    models: Models,
    tags: Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()] = None,
) -> Json:
    awake = [await backend.controls.wake_up(tags, model=model) for model in models]
    return {"status": "awake" if all(awake) else "sleeping", "tags": tags}


@router.get("/is_sleeping")
async def is_sleeping(backend: TheBackend, models: Models) -> Json:
    return {"is_sleeping": all([await backend.controls.is_sleeping(model=model) for model in models])}


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    backend: TheBackend, models: Models, reset_running_requests: bool = False, reset_external: bool = False
) -> Json:
    reset = backend.controls.reset_prefix_cache
    return {"success": all([await reset(reset_running_requests, reset_external, model=model) for model in models])}


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_adapter(backend: TheBackend, adapter: LoadAdapter, model: str | None = None) -> str:
    name, models = adapter.lora_name, (await backend.overview())["models"]
    if adapter.is_3d_lora_weight:
        raise ApiError("is_3d_lora_weight: such adapters cannot be loaded", "unsupported", "is_3d_lora_weight")
    if any(name == each["name"] for each in models):
        raise ApiError(f"lora_name: {name!r} is the name of a model", param="lora_name")
    owner = backend.adapters.get(name)
    if owner and not adapter.load_inplace:
        raise ApiError(f"lora_name: {name!r} is already loaded; load_inplace replaces it", param="lora_name")
    if owner and model not in (None, owner):
        raise ApiError(f"lora_name: {name!r} is an adapter of {owner}", param="lora_name")
    numbers = {its: number for each in models for its, number in each["loras"].items()}
    number = numbers.get(name) or max(numbers.values(), default=0) + 1
    await backend.controls.add_lora(LoRARequest(name, number, adapter.lora_path), model=owner or model)
    await _learn_adapters(backend)
    return f"Success: LoRA adapter '{name}' added successfully."


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_adapter(backend: TheBackend, adapter: UnloadAdapter) -> str:
    await _learn_adapters(backend)
    if (owner := backend.adapters.get(adapter.lora_name)) is None:
        raise ApiError(f"this pool has no adapter {adapter.lora_name!r:.200}", "not_found", "lora_name")
    await backend.controls.remove_lora(adapter.lora_name, model=owner)
    await _learn_adapters(backend)
    return f"Success: LoRA adapter '{adapter.lora_name}' removed successfully."


@router.post("/reload_weights")
async def reload_weights(backend: TheBackend, weights: ReloadWeights, model: str | None = None) -> Json:
    await backend.controls.reload_weights(weights.path, weights.version, weights.mode, model=model)
    return {"status": "reloaded", "version": weights.version}


async def _learn_adapters(backend: Backend) -> None:
    """The caller's next request may name an adapter before the monitor has looked again."""
    await backend.overview()
