"""Stands in for a trained draft head, where the weights are random. vLLM mixes this class into each rank's."""

import copy
from typing import Any


class StatedAcceptance:
    def accept_by_chance(self: Any, rates: list[float]) -> None:
        """From now on, `rates[n]` of the rows have their first `n + 1` drafts accepted, whatever those are."""
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

        runner = self.model_runner
        drafting = copy.copy(runner.speculative_config)
        drafting.rejection_sample_method, drafting.synthetic_acceptance_rates = "synthetic", rates
        runner.rejection_sampler = RejectionSampler(runner.sampler, drafting, runner.device)
