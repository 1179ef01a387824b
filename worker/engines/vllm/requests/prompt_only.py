"""The answer to a request that only asks how its prompt reaches the model. Nothing is run for it."""

from typing import Any

from promptmill.protocol.bodies import PROMPT_ONLY, Answer

from .pooling import Pooled
from .request_preparer import Prepared


def prompt_only_answer(prepared: Any) -> Answer:
    """It has what `echo` adds to the answer of a request that generates or pools."""
    answer = Answer(task=PROMPT_ONLY)
    if isinstance(prepared, Prepared):
        prompt = prepared.prompt.get("decoder_prompt", prepared.prompt)
        answer["prompt"] = prepared.prompt.get("encoder_prompt", prompt).get("prompt")
        answer["prompt_token_ids"] = prompt["prompt_token_ids"]
    elif isinstance(prepared, Pooled) and prepared.task != "scores":
        # A score that compares embeddings has two parts, the query and the document.
        answer["prompt_token_ids"] = [token for part in prepared.parts for token in part["prompts"]["prompt_token_ids"]]
    return answer
