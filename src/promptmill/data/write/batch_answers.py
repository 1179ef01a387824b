"""An OpenAI batch's output line in the form of any other row, for a person to read or to compare."""

from typing import Any

from promptmill.data.write.reading_back import index_of

Row = dict[str, Any]

BATCH_KEYS = {"id", "custom_id", "response", "error"}


def as_answer(row: Row) -> Row:
    """An OpenAI batch line as a row like any other. The ids and times in its response differ from run to run."""
    if row.keys() != BATCH_KEYS:
        return row
    response, error = row["response"] or {"status_code": 0, "body": {}}, row["error"]
    body = response["body"] if isinstance(response["body"], dict) else {}
    if response["status_code"] >= 400:
        said = body.get("error") or body
        error = {"code": f"status {response['status_code']}", "message": str(said.get("message", said))}
    answer = {"index": index_of(row), "input": {"custom_id": row["custom_id"]}, "error": error}
    samples = [_sample(choice) for choice in body.get("choices") or ()]
    if not samples:
        return answer | {"response": None if error else body.get("data") or body.get("output") or body}
    tokens = (body.get("usage") or {}).get("completion_tokens")
    return answer | samples[0] | {"output_tokens": tokens} | ({"completions": samples} if samples[1:] else {})


def _sample(choice: Row) -> Row:
    message = choice.get("message") or {"content": choice.get("text")}
    sample = {"text": message.get("content"), "finish_reason": choice.get("finish_reason")}
    return sample | {key: message[key] for key in ("reasoning", "tool_calls") if message.get(key)}
