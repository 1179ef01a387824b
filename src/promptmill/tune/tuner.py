"""Measures the baseline, and then one candidate after the other while the budget lasts."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from promptmill.errors import PoolError, PromptmillError, WaitTimeoutError
from promptmill.run.report import log_notes
from promptmill.run.rows import RunRows
from promptmill.run.spec import RunSpec
from promptmill.worker.supervision import gpus
from promptmill.worker.supervision.checkpoint import read_checkpoint
from promptmill.worker.supervision.settings import Settings

from . import speed
from .agreement import Reference
from .candidates import Candidate, Facts, suited_to
from .exactness import Baseline
from .requests import with_params
from .results import NOISE, Findings, Result
from .sample import draw_sample
from .trial import Trial

log = logging.getLogger("promptmill")

_RUNS_IN_A_BUDGET = 8  # One run of the sample may take this part of what is left.
_WARM_UP_REQUESTS = 64
# A candidate is given up once it has taken this many times as long as the baseline, and this much longer.
_SLOWEST_TIMES, _SLOWEST_S = 5, 30.0


@dataclass(frozen=True)
class TuneOptions:
    """What the user has asked of `tune` itself."""

    settings_with: Callable[[Sequence[str]], Settings]  # the user's settings, with these options added
    tries: Sequence[Candidate]
    draft: str | None
    budget_s: float
    only_baseline: bool


class Tuner:
    """`run` fills in `findings`, which are whole after each candidate."""

    def __init__(self, spec: RunSpec, options: TuneOptions) -> None:
        self._spec, self._options = spec, options
        self._deadline = time.monotonic() + options.budget_s
        self._trial_s = 0.0  # how long the last candidate took in all
        self.findings = Findings()

    def run(self) -> None:
        """Raises if the user's own settings give no figure."""
        spec, options = self._spec, self._options
        self._sample = draw_sample(RunRows(spec), spec.request.seed or 0)
        log_notes(spec.source.notes)
        self.findings.rows = self._sample.whole.rows
        if unusable := self._sample.unusable_rows:
            self.findings.notes.append(
                f"Rows that cannot be read, and are left out: {unusable:,}. `run --dry-run` shows them."
            )
        try:
            facts = self._measure_baseline()
            # On a GPU, the first start has filled the compile cache, so `run` will start sooner.
            if facts.gpus or not options.only_baseline:
                self._start_baseline_again()
        except WaitTimeoutError:
            if not self.findings.results:
                raise PoolError("the budget ended before your own settings had run any rows; raise --budget") from None
            self.findings.notes.append("The budget ended while your own settings ran. Raise --budget to try others.")
            return
        if not options.only_baseline:
            self._try_each([*options.tries, *suited_to(facts, options.draft)])

    def _measure_baseline(self) -> Facts:
        log.info("Starting with your own settings.")
        settings = self._options.settings_with(())
        with self._trial(settings) as trial:
            result = Result(Candidate("Your settings"), True, _gpus_of(trial), trial.start_s)
            self._info = trial.info
            self._grow_sample(trial, result)
            compared = self._run.requests[: max(speed.FIRST_ROWS, len(self._run.lengths) // 2)]
            self._reference = None if self._options.only_baseline else Reference(trial, compared)
        self._trial_s = 1.5 * (trial.start_s + self._run.seconds)
        engine_options, on_gpus = settings.engine_options.by_name(), sum(map(len, settings.gpu_groups()))
        return Facts(
            is_simulated=settings.engine == "sim",
            gpus=on_gpus,
            compute_capability=gpus.compute_capability() if on_gpus else None,
            tensor_parallel_size=max(1, len(trial.workers[0]["gpus"]) // settings.pipeline_parallel_size),
            options=engine_options,
            fingerprint=trial.info.fingerprint,
            checkpoint=read_checkpoint(settings.model, engine_options) if settings.engine == "vllm" else None,
            answer_tokens=self._run.output_tokens / max(1, len(self._run.lengths)),
            repeated_share=self._reference.repeated_share() if self._reference else 0.0,
        )

    def _grow_sample(self, trial: Trial, result: Result) -> None:
        """Run more and more rows, until they are enough or more would take too long."""
        size, step_s = speed.FIRST_ROWS, speed.step_seconds(trial)
        warning = "The sample did not keep the engines full, so the estimates are rough. Raise --budget."
        self.findings.notes.append(warning)
        while True:
            log.info("Running %s rows.", f"{min(size, len(self._sample.rows)):,}")
            self._run = run = trial.run(self._sample.rows[:size])
            if len(run.errors) == run.rows and not run.output_tokens:
                raise PoolError(f"every row of the sample failed. The first was {run.errors[0]}")
            result.speed = speed.speed_of(run, self._sample, step_s)
            self.findings.results, self.findings.sample_rows = [result], run.rows
            if speed.is_enough(run, self._sample):
                self.findings.notes.remove(warning)
                break
            most_s = self._left_s() / (2 if self._options.only_baseline else _RUNS_IN_A_BUDGET)
            if (size := speed.next_size(run, trial, step_s, most_s)) < 1.5 * run.rows:
                break
        if run.errors:
            self.findings.notes.append(
                f"{len(run.errors):,} of the sample's rows failed. The first was {run.errors[0]}"
            )

    def _start_baseline_again(self) -> None:
        """A second start is like the one that `run` will have, and its answers show what differs by chance."""
        log.info("Starting with your own settings again.")
        [result] = self.findings.results
        with self._trial(self._options.settings_with(())) as trial:
            result.start_s = trial.start_s
            if self._reference:
                result.agreement = self._reference.compare(trial)

    def _try_each(self, candidates: list[Candidate]) -> None:
        self.findings.skipped += [each for each in candidates if each.objection]
        waiting = [each for each in candidates if not each.objection]
        # The last trial that the budget has room for goes to the best ones together.
        while waiting and not (self._left_s() < 2 * self._trial_s and self.findings.combinations()):
            self._try(waiting.pop(0))
        for candidate in [*self.findings.combinations(), *waiting]:
            self._try(candidate)

    def _try(self, candidate: Candidate) -> None:
        if self._left_s() < self._trial_s:
            self.findings.skipped.append(candidate._replace(objection="the budget had no room for it"))
            return
        log.info("Trying %s.", candidate.name)
        result, started = Result(candidate), time.monotonic()
        try:
            with self._trial(self._options.settings_with(candidate.words)) as trial:
                self._measure(trial, result)
            self._start_again_if_slow(result)
            self._trial_s = time.monotonic() - started
        except WaitTimeoutError:
            is_slow = self._left_s() > 0
            result.error = (
                f"it took over {_SLOWEST_TIMES} times as long" if is_slow else "the budget ended while it ran"
            )
        except PromptmillError as error:
            result.error = error.message
        finally:
            if result.speed or result.error:
                self.findings.results.append(result)

    def _measure(self, trial: Trial, result: Result) -> None:
        result.gpus, result.start_s = _gpus_of(trial), trial.start_s
        trial.deadline = min(self._deadline, time.monotonic() + _SLOWEST_TIMES * self._run.seconds + _SLOWEST_S)
        trial.ask(
            [with_params(each, max_tokens=2, min_tokens=0) for each in self._run.requests[: self._warm_up_size()]]
        )
        step_s = speed.step_seconds(trial)
        run = trial.run(self._sample.rows[: self._run.rows])
        # Requests that are refused would make it look fast.
        if len(run.refusals) > len(self._run.refusals) + run.rows // 100:
            raise PoolError(f"it refused {len(run.refusals):,} requests of the sample. For one, {run.refusals[0]}")
        result.speed = speed.speed_of(run, self._sample, step_s)
        trial.deadline = self._deadline
        assert self._reference
        result.agreement = self._reference.compare(trial)
        noise = self.findings.results[0].agreement
        baseline = Baseline(self._info, self._sample, self._run, noise, has_fixed_prompts=not self._spec.pipeline)
        result.change = baseline.change_by(trial, run, result.agreement)
        result.is_exact = result.change is None

    def _start_again_if_slow(self, result: Result) -> None:
        """A first start may compile or download, which `run` then need not do. That matters only to a short job."""
        assert result.speed
        with_baseline_start_s = self.findings.results[0].start_s + result.speed.running_s
        if result.seconds < NOISE * with_baseline_start_s:
            return
        name = result.candidate.name
        log.info("Starting %s again.", name)
        try:
            with self._trial(self._options.settings_with(result.candidate.words)) as trial:
                result.start_s = trial.start_s
        except WaitTimeoutError:
            self.findings.notes.append(
                f"The time for {name} has a first start, which may be longer than the next. Raise --budget."
            )

    def _warm_up_size(self) -> int:
        return min(_WARM_UP_REQUESTS, max(1, self._run.rows // 8))

    def _trial(self, settings: Settings) -> Trial:
        return Trial(self._spec, settings, self._deadline)

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()


def _gpus_of(trial: Trial) -> int:
    """Where there is no GPU, each worker counts as one."""
    return len({gpu for worker in trial.workers for gpu in worker["gpus"]}) or len(trial.workers)
