"""What `promptmill run` tells its user, on standard error: notes, progress and the summary."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from promptmill.client.progress import Progress, QueueProgress
from promptmill.terminal_text import counted, escape_controls, shortened
from promptmill.worker.engines import EngineInfo

from .answers import Totals
from .spec import RunSpec

log = logging.getLogger("promptmill")

_CAUSE_CHARS = 300
_LIMITS = {
    "engines": "The engines set the pace.",
    "input": "Reading the input set the pace, and the engines had room.",
    "reader": "Keeping the answers on the disk set the pace.",
    "broker": "The broker set the pace: divide the job with --shard.",
}


@dataclass(frozen=True)
class RunSummary:
    """What a run has done. The rows include those of its earlier tries, and the rest is this try's alone."""

    done: int
    failed: int
    dropped: int
    totals: Totals
    seconds: float  # since a worker was first there
    shows_reuse: bool
    limited_by: str | None
    concurrency: int | None  # to which the workers were held after an engine's death
    files: str = ""  # a sentence on them, if the file is the unit
    unreadable: Sequence[str] = ()  # why each of those has no output

    def in_words(self, spec: RunSpec) -> str:
        """What the command says at its end."""
        totals = self.totals
        others = f"{self.dropped:,} dropped" if spec.pipeline else self._cut_off(spec)
        sentences = [f"{counted(self.done, 'row')} done, {self.failed:,} failed, {others}."]
        if self.files:
            sentences.append(self.files)
        if self.shows_reuse:
            sentences.append(
                "1 answer was reused." if totals.reused == 1 else f"{totals.reused:,} answers were reused."
            )
        if spec.pipeline:
            sentences.append(f"{totals.made:,} {'was' if totals.made == 1 else 'were'} made.")
        if totals.topped_up:
            sentences.append(f"{totals.topped_up:,} began from kept samples.")
        if totals.not_continued:
            sentences.append(f"{totals.not_continued:,} ran from the start, since such samples cannot be continued.")
        if totals.prompt_tokens:
            sentences.append(self._speed())
        if totals.accepted_drafts:
            steps = max(1, totals.output_tokens - totals.accepted_drafts)
            sentences.append(f"With drafts, a step gave each row {totals.output_tokens / steps:.2f} tokens.")
        if totals.prompt_tokens and self.limited_by and not spec.pipeline:
            sentences.append(_LIMITS[self.limited_by])
        if self.concurrency:
            sentences.append(f"After an engine died, each worker ran at most {self.concurrency} rows at once.")
        if self.failed:
            sentences.append("Each failed row has its cause under `error`.")
        if self.failed and spec.output.state_folder and not spec.pipeline:
            sentences.append("--retry-failed runs them again, also with other sampling parameters.")
        lines = [" ".join(sentences), *(f"Not readable: {cause}" for cause in self.unreadable)]
        if totals.failures and not self.done:  # The cause is then more likely in the command than in the rows.
            [(code, _)] = totals.failures.most_common(1)
            lines.append(f"A typical failure: {escape_controls(shortened(totals.first_messages[code], _CAUSE_CHARS))}")
        return "\n".join(lines)

    def _cut_off(self, spec: RunSpec) -> str:
        if spec.request.cut_answers_fail:
            return "counting any cut off by length"
        has_earlier_rows = self.totals.rows_seen < self.done + self.failed
        return f"{self.totals.cut_off:,} cut off by length{' in this run' if has_earlier_rows else ''}"

    def _speed(self) -> str:
        tokens, seconds = self.totals.output_tokens, self.seconds
        made = f"{counted(tokens, 'token')} in {seconds:.1f} s ({tokens / max(seconds, 1e-3):,.0f} tokens/s)"
        if not tokens:  # Scoring and pooling make none.
            made = f"It took {seconds:.1f} s"
        return (
            f"{made}; {self.totals.cached_tokens / self.totals.prompt_tokens:.0%} of prompt tokens came from the cache."
        )


def log_engine_notes(spec: RunSpec, info: EngineInfo) -> None:
    """Say what the model will do that the options did not ask for."""
    request, source = spec.request, spec.source
    if spec.has_function or request.task not in ("generate", "choose"):
        return
    unset = {name: value for name, value in info.default_sampling_params.items() if name not in request.params_of(None)}
    if unset and request.task == "generate":
        log.info("From the model's generation config: %s", ", ".join(f"{k}={v}" for k, v in unset.items()))
    if info.has_chat_template and source.has_raw_text and source.prompt_options.chat is None:
        log.info("The prompts are sent as raw text. This model has a chat template, which --chat applies.")


def terminal_progress(interval_s: float, *, readable: bool) -> Progress:
    """A bar on a terminal, and otherwise a line now and then."""
    line = _log_sentence if readable else _print_line
    return Progress(bar=True, on_progress=None if sys.stderr.isatty() else line, interval_s=interval_s)


def log_notes(notes: list[str]) -> None:
    """Reading goes on adding to the list, on another thread."""
    for _ in range(len(notes)):
        log.info("%s", notes.pop(0))


def _log_sentence(progress: QueueProgress) -> None:
    rows, tokens = f"{progress['completed']:,} of {progress['queued']:,}", progress["generated_response_tokens"]
    log.info("After %.0f s: %s rows, and %s tokens.", progress["seconds"], rows, f"{tokens:,}")


def _print_line(progress: QueueProgress) -> None:
    sys.stderr.write(json.dumps(progress) + "\n")
    sys.stderr.flush()
