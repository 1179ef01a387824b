"""A gateway as a producer meets it: real processes, and OpenAI's own client."""

import json
import re
import signal

import httpx
import openai
from openai.types import Batch
from prometheus_client.parser import text_string_to_metric_families

from tests.support import SIM, wait_until

CHAT = "/v1/chat/completions"
ANY_PORT = "127.0.0.1:0"


class Api:
    def __init__(self, shell, running, token="none"):
        self.running = running
        found = wait_until(lambda: re.search(r"are at (\S+)\n", running.stderr) or running.process.poll() is not None)
        assert found is not True, running.stderr
        self.url = found[1]
        headers = {"Authorization": f"Bearer {token}"}
        self.http = shell.enter_context(httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=100))
        # Strict, so that every reply is validated with the package's own models.
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=token,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )
        shell.callback(self.openai.close)

    def wait_for_a_worker(self, timeout_s=30):
        wait_until(lambda: self.http.get("/health?ready=true").is_success, timeout_s)
        return self

    def upload(self, lines, name="in.jsonl", **options):
        data = b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n" for each in lines)
        return self.openai.files.create(file=(name, data), purpose="batch", **options)

    def submit(self, lines, endpoint=CHAT, window="24h", **options):
        file = self.upload(lines)
        return self.openai.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window, **options)

    def when(self, batch, condition, timeout_s=60):
        def look():
            now = Batch.model_validate(self.openai.batches.retrieve(batch.id).model_dump(), strict=True)
            return condition(now) and now

        return wait_until(look, timeout_s)

    def ended(self, batch, timeout_s=60):
        return self.when(batch, lambda now: now.status in ("completed", "failed", "expired", "cancelled"), timeout_s)

    def lines(self, file_id):
        return [json.loads(each) for each in self.openai.files.content(file_id).content.splitlines()]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"promptmill_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items()) if samples else None


def serve(shell, *words, model=SIM):
    running, address = shell.start_listening("serve", *model, "--http", ANY_PORT, *words)
    api = Api(shell, running)
    api.broker = address
    return api


class Parts:
    """A broker and a gateway as commands of their own, to be killed and started again."""

    def __init__(self, shell, *gateway_words):
        self._shell, self._words = shell, ("--http", ANY_PORT, *gateway_words)
        self.broker, self.address = shell.start_listening("broker")
        self.api = self.start_gateway()

    def start_gateway(self):
        self.api = Api(self._shell, self._shell.start("gateway", "--broker", self.address, *self._words))
        return self.api

    def start_worker(self, *words):
        return self._shell.start("worker", "--broker", self.address, *SIM, *words)

    def start_broker(self):
        self.broker, _ = self._shell.start_listening("broker", bind=self.address)

    def kill_broker(self):
        self.broker.stop(signal.SIGKILL)

    def kill_gateway(self):
        self.api.running.stop(signal.SIGKILL)


def ask(text, **fields):
    return {"model": "echo", "messages": [{"role": "user", "content": text}], **fields}


def endless(text="on and on"):
    return ask(text, max_tokens=100_000, extra_body={"ignore_eos": True})


def line(custom_id, text="one two three", **fields):
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": ask(text, **fields)}


def said(output_line):
    return output_line["response"]["body"]["choices"][0]["message"]["content"]
