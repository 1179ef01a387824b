import json

from promptmill import RequestError
from promptmill.worker.engines.openai_shapes import to_answer
from promptmill.worker.engines.vllm.failure_causes import is_refusal


def test_the_responses_api_has_its_usage_counted_streamed_or_not():
    usage = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 8}}
    response = {"status": "incomplete", "usage": usage}
    for text in (json.dumps(response), f"event: response.incomplete\ndata: {json.dumps({'response': response})}\n\n"):
        answer = to_answer(200, text)
        assert [answer[key] for key in ("prompt_tokens", "cached_tokens", "output_tokens", "cut")] == [9, 8, 2, True]


def test_a_fault_in_the_engine_is_not_blamed_on_the_request():
    wrapped = RuntimeError()
    wrapped.__cause__ = ValueError("the schema is wrong")
    assert [is_refusal(error) for error in (RequestError(""), wrapped, AttributeError())] == [True, True, False]
