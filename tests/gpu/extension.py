"""A user's `worker_extension_cls`, through which the tests reach into a rank."""

from itertools import cycle

import torch

from benchmarks.gpu.stated_acceptance import StatedAcceptance

NAME = "tests.gpu.extension.Extension"


class Extension(StatedAcceptance):
    def spoil_weights(self):
        self.model_runner.get_model().model.norm.weight.data.neg_()

    def share_eagerly_and_count_preemptions(self):
        """The model is so small that sharing would never be worth its cost."""
        from promptmill.worker.engines.vllm.shared_attention import backend

        backend.WORTHWHILE_BYTES = backend.RETRY_BYTES = 1
        self.preemptions, execute = 0, self.model_runner.execute_model

        def counting(step, *args, **kwargs):
            self.preemptions += len(step.preempted_req_ids or ())
            return execute(step, *args, **kwargs)

        self.model_runner.execute_model = counting

    def count_preemptions(self):
        return self.preemptions

    def check_with_a_merge_that_does_nothing(self):
        from unittest.mock import patch

        from promptmill.worker.engines.vllm.shared_attention import plan, startup

        with patch.object(plan.Plan, "_merge"):
            return startup.turn_on(self.model_runner)[1]

    def run_out_of_memory_in_the_next_step(self):
        self.model_runner.execute_model = lambda *_, **__: torch.empty(2**42, dtype=torch.uint8, device="cuda")

    def draft_by_turns(self):
        """Every count then has its steps, however busy the machine is. One GPU's scheduler is in the rank's process."""
        from promptmill.worker.engines.vllm.speculation.draft_count import DraftCount

        counts = cycle([3] * 9 + [1] * 3 + [0] * 3 + [3, 0, 1])
        DraftCount.choose = lambda self, rows: next(counts)

    def count_drafting_steps(self):
        return self.model_runner.speculator._table._stamp
