"""Makes stop strings and constraints apply to the answer of a model that thinks, on a pool with a reasoning parser.

vLLM ends a sample at a stop string even inside its thinking. It also holds a raw prompt's constraint back until the
thinking ends, which never happens if it never began. Both are mended where vLLM registers a sample, since our requests
and OpenAI bodies all pass there.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from promptmill.protocol.bodies import Completion

# Some parsers look for thinking only if the chat's template was asked for it. A raw prompt has no template to ask.
_THINKING_ON = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
# The parser of gpt-oss does not name its markers.
_HARMONY_MARKERS = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


class Thinking:
    """Where one engine's model begins and ends its thinking."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._config = llm.vllm_config.structured_outputs_config

    def install(self) -> None:
        """Stand in front of the output processor, which sees each sample just before the core does."""
        add_request = self._llm.output_processor.add_request

        def add_sample(request: Any, *args: Any, **options: Any) -> None:
            params = request.sampling_params
            is_raw = request.reasoning_ended is None and request.reasoning_parser_kwargs is None
            if params and params.structured_outputs and is_raw:
                request.reasoning_ended = not self.delays_constraint(request.prompt_token_ids)
                request.reasoning_parser_kwargs = _THINKING_ON
            has_stops = params and params.stop and all(self.markers)
            is_thinking = has_stops and self._begins_inside(request)
            add_request(request, *args, **options)
            if has_stops:
                detokenizer = self._llm.output_processor.request_states[request.request_id].detokenizer
                detokenizer.update = _AnswerStops(detokenizer, self, is_thinking=is_thinking).update

        self._llm.output_processor.add_request = add_sample

    @cached_property
    def markers(self) -> tuple[str, str]:
        """The texts that begin and end the thinking. They are empty if the parser does not name them."""
        if self._llm.model_config.hf_config.model_type == "gpt_oss":
            return _HARMONY_MARKERS
        return self._parser.reasoning_start_str or "", self._parser.reasoning_end_str or ""

    @cached_property
    def end_token_ids(self) -> frozenset[int]:
        """For some models, the start of a tool call ends the thinking too."""
        return frozenset(getattr(self._parser, "reasoning_end_token_ids", ()))

    def text_of(self, token_ids: Sequence[int]) -> str:
        """With the special tokens, since a marker may be one."""
        return str(self._llm.get_tokenizer().decode(list(token_ids), skip_special_tokens=False))

    def delays_constraint(self, raw_prompt: list[int]) -> bool:
        """Whether this prompt's constraint holds only once the model has ended its thinking."""
        if self._config.enable_in_reasoning:
            return False
        return self._is_left_open(raw_prompt) and not self._parser.is_reasoning_end(raw_prompt)

    def split(self, completion: Completion) -> None:
        """Add `reasoning` and `content` to a sample whose prompt left the thinking open."""
        reasoning, _, content = completion["text"].partition(self.markers[1])
        completion["reasoning"], completion["content"] = reasoning, content or None

    def _begins_inside(self, request: Any) -> bool:
        if request.reasoning_ended is False and self._thinks_without_marker:
            return True
        return self._is_left_open(request.prompt_token_ids)

    def _is_left_open(self, prompt: list[int]) -> bool:
        """Only the last turn counts, since an earlier one may speak of a marker."""
        start, end = self.markers
        if not (start and end):
            return False
        last_turn = list(takewhile(lambda token: token not in self._turn_token_ids, reversed(prompt)))
        text = self.text_of(last_turn[::-1])
        return text.rfind(start) > text.rfind(end)

    @cached_property
    def _turn_token_ids(self) -> set[int]:
        """The special tokens that are no part of a marker."""
        markers = "".join(self.markers)
        return {token for token in self._llm.get_tokenizer().all_special_ids if self.text_of([token]) not in markers}

    @cached_property
    def _thinks_without_marker(self) -> bool:
        """Whether the parser takes a chat's answer for thinking from its first word."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        reasoning, content = self._parser.extract_reasoning("word", ChatCompletionRequest(messages=[]))
        return bool(reasoning and not content)

    @cached_property
    def _parser(self) -> Any:
        from vllm.reasoning import ReasoningParserManager

        parser_class = ReasoningParserManager.get_reasoning_parser(self._config.reasoning_parser)
        return parser_class(tokenizer=self._llm.get_tokenizer(), **_THINKING_ON)


class _AnswerStops:
    """Hides one sample's stop strings from its detokenizer while it thinks, and until its answer's first word.

    The blank lines after the thinking would otherwise meet a stop at a new line. A stop string that has the end marker
    in it is meant for the thinking, so it always applies.
    """

    def __init__(self, detokenizer: Any, thinking: Thinking, *, is_thinking: bool) -> None:
        self._detokenizer, self._thinking = detokenizer, thinking
        self._update: Callable[[list[int], bool], str | None] = detokenizer.update
        self._start, self._end = thinking.markers
        self._stops: list[str] = detokenizer.stop
        self._text = ""  # what may still become a marker
        self._read = self._read_first_words
        if is_thinking:
            self._begin_thinking()

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        """As the detokenizer's own. A step has several tokens where a draft model runs."""
        for place, token in enumerate(new_token_ids):
            self._text += self._thinking.text_of([token])
            if self._read(token):
                stop = self._update(new_token_ids[:place], False)
                self._detokenizer.stop = self._stops
                del self._detokenizer.update  # The rest of the sample does not come this way.
                return stop or self._update(new_token_ids[place:], stop_terminated)
        return self._update(new_token_ids, stop_terminated)

    def _begin_thinking(self) -> None:
        self._detokenizer.stop = [stop for stop in self._stops if self._end in stop]
        self._read = self._read_thinking

    # Each of these three returns whether the answer has begun with this token.

    def _read_first_words(self, token: int) -> bool:
        text = self._text.lstrip()
        if text.startswith(self._start):
            self._begin_thinking()
            return False
        return not self._start.startswith(text)

    def _read_thinking(self, token: int) -> bool:
        _, has_ended, rest = self._text.partition(self._end)
        if not has_ended:
            self._text = self._text[-len(self._end) :]
            return token in self._thinking.end_token_ids
        self._text, self._read = rest, self._read_blank_lines
        return self._read_blank_lines(token)

    def _read_blank_lines(self, token: int) -> bool:
        return bool(self._text.strip())
