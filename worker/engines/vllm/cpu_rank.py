"""vLLM's class for one rank on a CPU, with a fault mended. vLLM imports it by name, in the rank's process."""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker


class CpuRank(CPUWorker):  # type: ignore[misc]
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        # A head that is tied to the embeddings computes with a packed copy of them, which a reload leaves as it was.
        if getattr(self.model_config.hf_text_config, "tie_word_embeddings", False):
            for layer in self.model_runner.get_model().modules():
                if isinstance(layer, ParallelLMHead):
                    layer.quant_method.process_weights_after_loading(layer)
