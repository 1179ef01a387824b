"""Errors in OpenAI's shape, with the statuses from which its clients choose an exception."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from promptmill.errors import PromptmillError

STATUSES = {
    **dict.fromkeys(("invalid_request", "usage", "unsupported", "context_length_exceeded", "control_failed"), 400),
    "unauthorized": 401,
    "forbidden": 403,
    **dict.fromkeys(("not_found", "unknown_model"), 404),
    "method_not_allowed": 405,
    "conflict": 409,
    "too_large": 413,
    "overloaded": 429,
    "disk_full": 507,
    **dict.fromkeys(("no_broker", "no_worker", "worker_lost", "aborted", "closed", "timeout"), 503),
}
_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
    507: "server_error",
}


class ApiError(PromptmillError):
    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None) -> None:
        super().__init__(message, code)
        self.param = param


def as_json(error: PromptmillError) -> dict[str, Any]:
    kind = _TYPES.get(STATUSES.get(error.code, 500), "invalid_request_error")
    param = error.param if isinstance(error, ApiError) else None
    return {"error": {"message": error.message, "type": kind, "param": param, "code": error.code}}


def as_response(error: PromptmillError) -> Response:
    status = STATUSES.get(error.code, 500)
    headers = {"Retry-After": "1"} if status in (429, 503) else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.code in ("engine_crash", "conflict"):
        headers["X-Should-Retry"] = "false"  # or OpenAI's clients send it twice more, to no purpose
    return Response(json.dumps(as_json(error)), status, headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    for kind in (PromptmillError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(_: Request, error: Exception) -> Response:
    match error:
        case PromptmillError():
            return as_response(error)
        case RequestValidationError():
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"][1:]))[:200]
            return as_response(ApiError(f"{param or 'body'}: {first['msg']}", param=param or None))
        case HTTPException() if isinstance(error.__cause__, PromptmillError):  # raised while FastAPI read the body
            return as_response(error.__cause__)
        case HTTPException():
            code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
            return as_response(ApiError(error.detail, code))
        case ClientDisconnect():
            return as_response(ApiError("the connection closed before the body had arrived"))
    return as_response(ApiError("the gateway failed; its log has the cause", "internal_error"))
