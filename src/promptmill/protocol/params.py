"""Sampling parameters: vLLM's fields, checked without vLLM."""

import difflib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError

from promptmill.errors import UsageError

from . import limits
from .codec import explain

_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Size = Annotated[int, Field(ge=0, lt=2**31)]
_TopCount = Annotated[int | bool, Field(ge=-1, lt=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Strings = Annotated[list[Annotated[str, Field(min_length=1)]], Strict(False)]
_TokenIds = Annotated[list[_TokenId], Strict(False)]


class Params(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    if not TYPE_CHECKING:  # so that editors still see the fields as arguments

        def __init__(self, **values):
            try:
                # NumPy's numbers are no Python numbers.
                super().__init__(**{k: v.item() if getattr(v, "ndim", 1) == 0 else v for k, v in values.items()})
            except ValidationError as error:
                unknown = sorted(values.keys() - type(self).model_fields.keys())
                if not unknown:
                    raise UsageError(explain(error)) from None
                near = difflib.get_close_matches(name := unknown[0][:200], type(self).model_fields, 1, 0.8)
                raise UsageError(f"{name}: no such parameter{''.join(f'. Did you mean {n}?' for n in near)}") from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in given(self).items())})"

    def clone(self) -> Self:
        """Return a deep copy of these parameters."""
        return self.model_copy(deep=True)


def given(params: Params) -> dict[str, Any]:
    """The fields that were set."""
    return {name: getattr(params, name) for name in sorted(params.model_fields_set)}


def checked(kind: type[Params], values: Mapping[str, Any], also_known: Container[str] = ()) -> dict[str, Any]:
    """`values` in their proper types. An engine that has newer fields than ours names them."""
    ours = {k: v for k, v in values.items() if k not in also_known or k in kind.model_fields}
    return {**values, **given(kind(**ours))}


class RequestOutputKind(Enum):
    """What each output of `AsyncClient.generate` holds, as the `output_kind` of its `SamplingParams`.

    `CUMULATIVE` is all tokens so far, `DELTA` is only the new ones, and `FINAL_ONLY` gives one output at the end.
    """

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class PoolingParams(Params):
    """The parameters of `embed`, `classify`, `score` and `encode`, with the fields of `vllm.PoolingParams`.

    It needs no vLLM in this process. An unknown field or a wrong value raises a `UsageError`.
    """

    task: str | None = None
    use_activation: bool | None = None
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    step_tag_id: _TokenId | None = None
    returned_token_ids: _TokenIds | None = None
    skip_reading_prefix_cache: bool | None = None
    extra_kwargs: dict[str, Any] | None = None
    output_kind: Any = RequestOutputKind.FINAL_ONLY
    late_chunking_params: Any = None  # vLLM 0.26 lacks it


@dataclass
class StructuredOutputsParams:
    """A constraint on an answer, for the `structured_outputs` of `SamplingParams`, with the fields of vLLM's class.

    Give one of `json` (a JSON schema), `regex`, `choice`, `grammar`, `json_object` and `structural_tag`. A dict with
    these keys does as well. To get the answer parsed too, give the call a `schema` instead.
    """

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class SamplingParams(Params):
    """The parameters of a request that generates, with the fields of `vllm.SamplingParams`.

    Unlike in vLLM, `max_tokens` defaults to None, so an answer runs to its end or to the end of the context.

    It needs no vLLM in this process. An unknown field or a wrong value raises a `UsageError`. A request fails if it
    sets a field that the pool's version of vLLM lacks. It has the fields of vLLM 0.26 to 0.36. For newer ones, pass
    vLLM's own class.

    Before vLLM 0.35, `prompt_logprobs` with `skip_reading_prefix_cache=False` is refused, since its numbers would be
    arbitrary.
    """

    n: Annotated[int, Field(ge=1, le=limits.SAMPLES)] = 1
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[str, Field(min_length=1)] | _Strings | None = None
    stop_token_ids: _TokenIds | None = None
    ignore_eos: bool = False
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    min_tokens: _Size = 0
    logprobs: _TopCount | None = None
    prompt_logprobs: _TopCount | None = None
    logprob_token_ids: _TokenIds | None = None
    flat_logprobs: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: Any = RequestOutputKind.CUMULATIVE
    skip_clone: bool = False
    structured_outputs: Any = None
    # JSON has only text for keys.
    logit_bias: dict[Annotated[_TokenId, Strict(False)], float] | None = None
    allowed_token_ids: _TokenIds | None = None
    extra_args: dict[str, Any] | None = None
    bad_words: _Strings | None = None
    skip_reading_prefix_cache: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    repetition_detection: Any = None
    # vLLM 0.26 lacks these. An engine that lacks one fails the requests that set it.
    prompt_logprob_start: _Size | None = None
    prompt_logprob_token_ids: Any = None
    routed_experts_prompt_start: _Size | None = None
    stream_interval: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    trace_decode_token_ids: _TokenIds | None = None
    watermarking: bool | None = None
