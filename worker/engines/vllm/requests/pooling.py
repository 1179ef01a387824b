"""Embeddings, classes and scores, through the same processors as in `vllm.LLM`."""

import asyncio
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy
from vllm.pooling_params import PoolingParams as VllmPoolingParams

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body
from promptmill.protocol.params import PoolingParams

from ... import request_checks
from .. import versions

_VLLM_FIELDS = frozenset(VllmPoolingParams.__struct_fields__)


@dataclass
class Pooled:
    task: str
    processor: Any
    parts: list[dict[str, Any]]  # for a score that compares embeddings, the query and then each document

    async def run(self, llm: Any, name: str, lora: Any, *, echo: bool) -> Answer:
        from vllm.entrypoints.pooling.offline import OfflineOutputsContext

        async def encode(number: int, part: dict[str, Any]) -> Any:
            outputs = llm.encode(part["prompts"], part["params"], f"{name}-{number}", lora_request=lora)
            return [output async for output in outputs][-1]

        outputs = await asyncio.gather(*(encode(*numbered) for numbered in enumerate(self.parts)))
        queries = 1 if self.task in ("score", "scores") else None
        outputs = self.processor.post_process_offline(ctx=OfflineOutputsContext(outputs=outputs, n_queries=queries))
        # A score that compares embeddings is a bare tensor, whose `data` is itself.
        arrays = [output.outputs.data.float().cpu().numpy().astype("<f4") for output in outputs]
        data = numpy.array([each.item() for each in arrays], "<f4") if self.task == "scores" else arrays[0]
        answer = Answer(
            task=self.task,
            data=(list(data.shape), data.tobytes()),
            prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
            cached_tokens=sum(output.num_cached_tokens or 0 for output in outputs),
        )
        if echo and self.task != "scores":
            answer["prompt_token_ids"] = outputs[0].prompt_token_ids
        return answer


class Pooling:
    def __init__(self, llm: Any, chat_template: str | None) -> None:
        self._llm, self._chat_template = llm, chat_template
        self.supported_tasks: tuple[str, ...] = ()

    @cached_property
    def _processors(self) -> Any:
        from vllm.entrypoints.pooling import offline

        return offline.init_pooling_io_processors(
            supported_tasks=self.supported_tasks,
            vllm_config=self._llm.vllm_config,
            renderer=self._llm.renderer,
            chat_template_config=offline.ChatTemplateConfig(chat_template=self._chat_template),
        )

    def prepare(self, body: Body, prompt: dict[str, Any]) -> Pooled:
        from vllm.entrypoints.pooling import offline

        model = self._llm.model_config
        if model.runner_type != "pooling":
            raise RequestError(f"this model generates; for {body.task}, start it with --runner pooling", "unsupported")
        values = request_checks.read_params(body.params, model.get_vocab_size(), _VLLM_FIELDS, PoolingParams)
        if unknown := values.keys() - _VLLM_FIELDS:
            raise RequestError(f"{min(unknown)}: this version of vLLM has no such parameter")
        own = model.get_pooling_task(self.supported_tasks)
        task = (values.get("task") or own) if body.task == "encode" else body.task
        kind = offline.SCORE_TYPE_MAP.get(own) if task == "score" else task
        if kind not in self._processors or task not in (own, "score"):
            raise RequestError(f"this model's task is {own}, and it cannot do {task}", "unsupported")
        processor = self._processors[kind]
        values["task"] = processor.pooling_task if task == "score" else task
        if chunking := values.get("late_chunking_params"):
            values["late_chunking_params"] = versions.late_chunking_params(chunking)
        params = VllmPoolingParams(**values)
        msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=VllmPoolingParams)
        common = {
            "pooling_task": params.task,
            "pooling_params": params,
            "tokenization_kwargs": body.tokenization,
            "lora_request": None,
            "priorities": None,
        }
        if task == "score":
            pair = processor.valid_inputs(body.query, body.documents or body.document)
            template = (body.chat or {}).get("chat_template")
            context = offline.OfflineScoringInputsContext(scoring_data=pair, chat_template=template, **common)
        else:
            context = offline.OfflineEncodeInputsContext(prompts=[prompt], **common)
        parts, _ = processor.get_request_factory_offline(context)
        rendered = [processor.render(part) for part in parts()]
        for part in rendered if body.cache_salt else ():
            part["prompts"]["cache_salt"] = body.cache_salt  # a pair, or a chat as tokens, comes without it
        return Pooled("scores" if body.documents else task, processor, rendered)
