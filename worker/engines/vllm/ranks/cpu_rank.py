"""vLLM's class for one rank on a CPU, with some faults mended. vLLM imports it by name, in the rank's process."""

import os
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker

from .. import versions


class CpuRank(CPUWorker):  # type: ignore[misc]
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Mamba and LoRA are mended before the model first runs."""
        if self.model_config.is_hybrid or self.model_config.is_attention_free:
            versions.save_states_only_at_chunk_ends()
        super().load_model(*args, **kwargs)
        if self.vllm_config.lora_config:
            from . import cpu_lora

            cpu_lora.mask_rows_without_adapter()
            cpu_lora.score_prompts_singly(self.model_runner)

    def compile_or_warm_up_model(self) -> Any:
        # By now all ranks have mapped the memory that they share. With a name, it would outlive them after a kill.
        for file in Path("/dev/shm").glob(f"{os.getenv('VLLM_DIST_IDENT')}-*-cpushm_*"):
            file.unlink(missing_ok=True)
        return super().compile_or_warm_up_model()

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """A seeded row whose prompt is not yet all read draws nothing.

        vLLM would draw a token for it and then rewind its generator. A CPU's cannot be rewound, so the engine died.
        """
        if not hasattr(self.model_runner, "discard_request_mask"):  # Only vLLM's first model runner does that.
            return super().sample_tokens(*args, **kwargs)
        generators, is_unread = self.model_runner.input_batch.generators, self.model_runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if is_unread[row]}
        try:
            return super().sample_tokens(*args, **kwargs)
        finally:
            generators.update(set_aside)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        # A head that is tied to the embeddings computes with a packed copy of them, which a reload leaves as it was.
        if getattr(self.model_config.hf_text_config, "tie_word_embeddings", False):
            for layer in self.model_runner.get_model().modules():
                if isinstance(layer, ParallelLMHead):
                    layer.quant_method.process_weights_after_loading(layer)
