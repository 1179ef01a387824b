"""What a run tells its user, on standard error: notes, progress and the summary."""

import json
import logging
import sys
import time
from typing import Any

from promptmill.client.progress import Progress, QueueProgress
from promptmill.client.transport.live_job_state import Counts
from promptmill.worker.engines import EngineInfo

from .requests import is_constrained
from .spec import Plan

log = logging.getLogger("promptmill")

_LIMITS = {
    "engines": "The engines set the pace.",
    "input": "Reading the input set the pace, and the engines had room.",
    "broker": "The broker set the pace: divide the job with --shard.",
}


class Report:
    def __init__(self, plan: Plan, kept_rows: int, status: dict[str, Any]) -> None:
        self._plan, self._kept_rows, self._before = plan, kept_rows, status
        self._progress = terminal_progress(plan)
        self._running_since: float | None = None
        if done := kept_rows + status["completed"] + status["failed"]:
            log.info("Resuming: %s already finished.", "1 row is" if done == 1 else f"{done:,} rows are")

    def engine_is_ready(self, info: EngineInfo) -> None:
        plan = self._plan
        if plan.recipe.task not in ("generate", "choose"):
            return
        given = plan.recipe.params | plan.recipe.overrides
        unset = {name: value for name, value in info.default_sampling_params.items() if name not in given}
        if unset and plan.recipe.task == "generate":
            log.info("From the model's generation config: %s", ", ".join(f"{k}={v}" for k, v in unset.items()))
        if info.has_chat_template and plan.source.has_raw_text and plan.prompt.chat is None:
            log.info("The prompts are sent as raw text. This model has a chat template, which --chat applies.")

    def update(self, status: dict[str, Any]) -> None:
        log_notes(self._plan.source.notes)
        if self._running_since is None and status["state"] != "waiting":
            self._running_since = time.monotonic()
        self._progress.update(
            self._counts(status), f"waiting for {status['waiting_for']}" if status["waiting_for"] else ""
        )

    def close(self) -> None:
        self._progress.close()

    def summary(self, status: dict[str, Any], reused: int | None) -> None:
        """`reused` is None for a run that looked for no kept answers."""
        self._progress.finish(self._counts(status))
        self.close()
        done, new = self._kept_rows + status["completed"], {k: status[k] - self._before[k] for k in _TOKEN_COUNTS}
        rows = "row" if done == 1 else "rows"
        recipe = self._plan.recipe
        cut_rows_fail = recipe.fail_on_length or is_constrained(recipe.params | recipe.overrides)
        cut_off = "counting any" if cut_rows_fail else f"{status['cut_off']:,}"
        lines = [f"{done:,} {rows} done, {status['failed']:,} failed, {cut_off} cut off by length."]
        if reused is not None:
            lines.append(reused_line(reused))
        if new["prompt_tokens"]:
            seconds = time.monotonic() - (self._running_since or 0)
            lines.append(speed_line(new["output_tokens"], seconds, new["cached_tokens"] / new["prompt_tokens"]))
            lines.append(_LIMITS.get(status["limited_by"], ""))
        if status["concurrency"]:
            lines.append(f"After an engine died, each worker ran at most {status['concurrency']} rows at once.")
        if status["failed"] and self._plan.state_folder():
            lines.append(
                "Each failed row has its cause under `error`. --retry-failed runs them again, with any parameters."
            )
        log.info(" ".join(filter(None, lines)))

    def _counts(self, status: dict[str, Any]) -> Counts:
        finished = self._kept_rows + status["completed"] + status["failed"]
        # The tokens are this run's alone, like the seconds that a reader divides them by.
        tokens = status["output_tokens"] - self._before["output_tokens"]
        return Counts(self._kept_rows + status["total"], finished, tokens, status["unfinished_tokens"])


_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")


def speed_line(tokens: int, seconds: float, cached_share: float) -> str:
    """The summary's sentence on the tokens that this run made. Scoring and pooling make none."""
    made = f"{tokens:,} tokens in {seconds:.1f} s ({tokens / max(seconds, 1e-3):,.0f} tokens/s)"
    return f"{made if tokens else f'It took {seconds:.1f} s'}; {cached_share:.0%} of prompt tokens came from the cache."


def reused_line(reused: int) -> str:
    """The summary's sentence on kept answers."""
    return "1 answer was reused." if reused == 1 else f"{reused:,} answers were reused."


def terminal_progress(plan: Plan) -> Progress:
    """A bar on a terminal, and otherwise a line now and then."""
    line = _log_sentence if plan.readable else _print_line
    return Progress(bar=True, on_progress=None if sys.stderr.isatty() else line, interval_s=plan.progress_interval_s)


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
