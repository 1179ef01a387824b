"""A server on loopback with the errors, limits and headers that OpenAI documents. It repeats the prompt's words."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
NAME = "judge"
PROBE = "Say OK."
_CHAT_FIELDS = {
    *("model", "messages", "n", "temperature", "top_p", "seed", "stop", "max_completion_tokens", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "tools", "response_format", "stream", "logprobs", "top_logprobs"),
}


def error(status, message, kind="invalid_request_error", code=None, **headers):
    body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return status, body, {name.replace("_", "-"): value for name, value in headers.items()}


NO_QUOTA = error(429, "There is no credit left.", "insufficient_quota", "credit_balance_exhausted")
OVERLOADED = error(503, "The engine is overloaded.", "service_unavailable_error", "server_is_overloaded")
BROKEN = error(500, "The server had an error.", "server_error")
HANG_UP = 0, None, {}


class Limit:
    """So much a minute, enforced over `burst_s`. It reads no clock."""

    def __init__(self, per_minute, burst_s=1.0):
        self.per_minute, self._rate = per_minute, per_minute / 60
        self.left = self._most = self._rate * burst_s
        self._at = None

    def wait_s(self, cost, now):
        self.left = min(self._most, self.left + self._rate * (now - (now if self._at is None else self._at)))
        self._at = now
        return max(0.0, (min(cost, self._most) - self.left) / self._rate)

    def headers(self, kind):
        return {
            f"x-ratelimit-limit-{kind}": self.per_minute,
            f"x-ratelimit-remaining-{kind}": max(0, int(self.left)),
            f"x-ratelimit-reset-{kind}": f"{(self._most - self.left) / self._rate:.3f}s",
        }


def said(request):
    if "messages" not in request:
        return request.get("input", request.get("prompt"))
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else "parts"


class MockServer(ThreadingHTTPServer):
    """`trouble` gets each row's request, and may return a reply for it."""

    request_queue_size = 1024

    def __init__(self, limits=None, *, states_limits=True, latency_s=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.limits, self.states_limits, self.latency_s = limits or {}, states_limits, latency_s
        self.version, self.card = f"{NAME}-2025-01-01", {"id": NAME, "owned_by": "system"}
        self.trouble = lambda request: None
        self.requests, self.answered = [], []  # of rows, and the latter with their times and tokens
        self.refusals = 0
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A caller may hang up."""

    def reply(self, path, authorization, request):
        if authorization != f"Bearer {KEY}":
            return error(401, f"Incorrect API key provided: {authorization}.", code="invalid_api_key")
        if path == "/v1/models":
            return 200, {"object": "list", "data": [self.card]}, {}
        if path not in ("/v1/chat/completions", "/v1/completions", "/v1/embeddings"):
            return error(404, f"Invalid URL (POST {path})")
        if request["model"] != self.card["id"]:
            return error(404, f"The model `{request['model']}` does not exist.", code="model_not_found")
        if path == "/v1/completions" and self.card["owned_by"] != "vllm":
            return error(404, "This is a chat model and not supported in the v1/completions endpoint.")
        if "max_tokens" in request and self.card["owned_by"] != "vllm":
            return error(
                400, "'max_tokens' is not supported. Use 'max_completion_tokens'.", code="unsupported_parameter"
            )
        if "messages" in request and self.card["owned_by"] != "vllm" and (unknown := request.keys() - _CHAT_FIELDS):
            return error(400, f"Unrecognized request argument supplied: {min(unknown)}")
        is_row = said(request) != PROBE
        with self._lock:
            if is_row:
                self.requests.append(request)
            if trouble := self.trouble(request):
                return trouble
            body = self._answer(request)
            refusal, headers = self._charge(body["usage"]["total_tokens"])
            if is_row and not refusal:
                self.answered.append((time.monotonic(), body["usage"]["total_tokens"]))
        if refusal:
            return refusal[0], refusal[1], refusal[2] | headers
        time.sleep(self.latency_s)
        return 200, f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n" if request.get("stream") else body, headers

    def _charge(self, tokens):
        costs, now, refusal, headers = {"requests": 1, "tokens": tokens}, time.monotonic(), None, {}
        for kind, limit in self.limits.items():
            if costs[kind] > limit.per_minute:
                refusal = error(
                    429, f"Request too large for {NAME} on tokens per min (TPM).", kind, "rate_limit_exceeded"
                )
            elif wait_s := limit.wait_s(costs[kind], now):
                message = f"Rate limit reached for {NAME} on {kind} per min."
                refusal = refusal or error(429, message, kind, "rate_limit_exceeded", retry_after=math.ceil(wait_s))
        self.refusals += refusal is not None
        for kind, limit in self.limits.items():
            limit.left -= 0 if refusal else costs[kind]
            headers |= limit.headers(kind) if self.states_limits else {}
        return refusal, headers

    def _answer(self, request):
        words = said(request).split()
        if "input" in request:
            usage = {"prompt_tokens": len(words), "total_tokens": len(words)}
            return {"model": self.version, "data": [{"index": 0, "embedding": [len(words), 0.5]}], "usage": usage}
        kept, n = words[: request.get("max_completion_tokens")], request.get("n", 1)
        message, reason = {"role": "assistant", "content": " ".join(kept)}, "stop" if kept == words else "length"
        if "tools" in request:
            function = {"name": request["tools"][0]["function"]["name"], "arguments": "{}"}
            message |= {"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
            reason = "tool_calls"
        usage = {"prompt_tokens": len(words), "completion_tokens": n * len(kept)}
        choices = [{"index": index, "message": message, "finish_reason": reason} for index in range(n)]
        start = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": self.version}
        return start | {"choices": choices, "usage": usage | {"total_tokens": sum(usage.values())}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        status, body, headers = self.server.reply(self.path, self.headers.get("authorization"), request)
        if not status:
            self.close_connection = True
            return
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
