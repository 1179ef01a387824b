"""What evaluation harnesses ask about a model: its name, its context, and its tokenizer."""

import contextlib
import time
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from promptmill.errors import JobError, PoolError

from . import live
from .backend import Backend, TheBackend
from .errors import ApiError
from .json_checks import Json

router = APIRouter()

_STARTED_AT = int(time.time())


class Tokenize(BaseModel):
    model_config = ConfigDict(extra="allow")  # the options of a chat template, which the worker checks

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Json], Field(fail_fast=True)] | None = None
    add_special_tokens: bool = True


class Detokenize(BaseModel):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(fail_fast=True)


@router.get("/v1/models")
async def list_models(backend: TheBackend) -> Json:
    status = await backend.overview()
    loaded = {worker["model"] for worker in status["workers"] if worker["state"] not in ("loading", "dead")}
    cards: list[Json] = []
    for model in status["models"]:
        name = model["name"]
        card = {"object": "model", "created": _STARTED_AT, "owned_by": "promptmill", "max_model_len": None}
        if name in loaded:
            with contextlib.suppress(PoolError, JobError):
                card["max_model_len"] = await _max_model_len(backend, name)
        cards += [{"id": name, "parent": None} | card, *({"id": x, "parent": name} | card for x in model["loras"])]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}")
async def retrieve(backend: TheBackend, name: str) -> Json:
    for card in (await list_models(backend))["data"]:
        if card["id"] == name:
            return dict(card)
    raise ApiError(f"this pool has no model {name!r:.200}", "unknown_model", "model")


@router.post("/tokenize", response_model=None)
async def tokenize(backend: TheBackend, request: Request, body: Tokenize) -> Json | Response:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("prompt: give either a prompt or messages", param="prompt")
    if body.prompt is None:
        # As a live request, so that it is rendered, and confined to what its tenant may open, just as a chat is.
        return live.relay(backend, request, {name: value for name, value in body if name in body.model_fields_set})
    model = backend.model_for(body.model)
    tokens = await backend.controls.tokenize(body.prompt, body.add_special_tokens, model=model)
    return {"count": len(tokens), "max_model_len": await _max_model_len(backend, model), "tokens": tokens}


@router.post("/detokenize")
async def detokenize(backend: TheBackend, request: Detokenize) -> Json:
    return {"prompt": await backend.controls.detokenize(request.tokens, model=backend.model_for(request.model))}


async def _max_model_len(backend: Backend, model: str | None) -> int:
    return int((await backend.controls.model_info(model=model))["max_model_len"])
