"""Whether a setting changes the answers by more than rounding.

An option's name does not tell, since vLLM has hundreds. So this also goes by what happened to the sample.
"""

from dataclasses import dataclass

from promptmill import fingerprint
from promptmill.worker.engines import EngineInfo

from .agreement import Agreement
from .sample import Sample
from .trial import Run, Trial

# Another batch size or kernel changes a logprob by up to this much on average.
_ROUNDING_IN_32_BITS, _ROUNDING_IN_16_BITS = 0.005, 0.05
_TIED_SHARE = 0.1  # So many results may be near a tie, which rounding decides.
_TIMES_THE_NOISE = 2


@dataclass(frozen=True)
class Baseline:
    """What the user's own settings did."""

    info: EngineInfo
    sample: Sample
    run: Run
    noise: Agreement  # between two starts
    has_fixed_prompts: bool  # Those of a function may depend on answers that were drawn by chance.

    def change_by(self, trial: Trial, run: Run, agreement: Agreement) -> str | None:
        """How the setting of `trial` changes the answers, or None if it is exact."""
        changes = fingerprint.differences(_answer_fields(self.info), _answer_fields(trial.info))
        if changes:
            return "; ".join(changes)
        return self._change_by_context(trial, run) or self._change_in_rows(run) or self._change_in_tokens(agreement)

    def _change_by_context(self, trial: Trial, run: Run) -> str | None:
        """Another length of context changes nothing only if the shorter one holds every answer of the whole input."""
        if trial.info.max_model_len == self.info.max_model_len:
            return None
        context = min(trial.info.max_model_len, self.info.max_model_len)
        if max(run.most_tokens, self.run.most_tokens) >= context:
            return f"a context of {context:,} tokens cuts answers off"
        if run.rows == self.sample.whole.rows:
            return None
        longest = trial.run(self.sample.longest)
        if longest.refusals:
            return f"it refuses some of the longest rows: {longest.refusals[0]}"
        if max(run.most_tokens_allowed, longest.most_tokens_allowed) >= context:
            return f"a context of {context:,} tokens may cut answers off, unless --max-tokens ends them sooner"
        return None

    def _change_in_rows(self, run: Run) -> str | None:
        if len(run.refusals) != len(self.run.refusals):
            return f"it refuses {len(run.refusals):,} requests of the sample, and yours {len(self.run.refusals):,}"
        if self.has_fixed_prompts and run.prompt_tokens != self.run.prompt_tokens:
            return f"the sample's prompts have {run.prompt_tokens:,} tokens in place of {self.run.prompt_tokens:,}"
        return None

    def _change_in_tokens(self, agreement: Agreement) -> str | None:
        is_32_bits = self.info.fingerprint.get("dtype") == "float32"
        rounding = _ROUNDING_IN_32_BITS if is_32_bits else _ROUNDING_IN_16_BITS
        if _exceeds(agreement.logprob_change, self.noise.logprob_change, rounding):
            return "the logprobs change by more than rounding"
        if _exceeds(agreement.strayed_answers, self.noise.strayed_answers, _TIED_SHARE):
            return f"{agreement.strayed_answers:.0%} of the greedy answers take an unlikely token, or end elsewhere"
        tied_results = max(1, _TIED_SHARE * agreement.compared_results)
        if _exceeds(agreement.changed_results, self.noise.changed_results, tied_results):
            return f"{agreement.changed_results} of {agreement.compared_results} results change"
        return None


def _exceeds(measured: float | None, noise: float | None, rounding: float) -> bool:
    return measured is not None and measured > rounding + _TIMES_THE_NOISE * (noise or 0)


def _answer_fields(info: EngineInfo) -> dict[str, str]:
    fields = fingerprint.select(fingerprint.REUSE, info.fingerprint)
    return {name: value or fingerprint.UNSET for name, value in fields.items()}
