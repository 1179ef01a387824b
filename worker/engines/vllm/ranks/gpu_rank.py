"""vLLM's class for one rank on a GPU, with our attention. vLLM imports these by name, in the rank's process.

A user's `worker_extension_cls` is mixed into them, as it would be into vLLM's.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

from .. import speculation, versions, weight_files
from ..failure_causes import in_brief
from . import expert_routing


class GpuRank(Worker):  # type: ignore[misc]
    """A rank with vLLM's attention, whose scratch memory is limited."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Register our backend first, since each layer chooses one as it is made."""
        from .attention_registry import register

        register(self._attention_backend())
        super().load_model(*args, **kwargs)
        expert_routing.compile_once()
        if versions.runs_every_kind_of_model_fast() and self.vllm_config.use_replayssm_trackers:
            self._prepare_recurrent_states()
        if speculation.is_ours(self.vllm_config):
            self._prepare_speculation()

    def _prepare_recurrent_states(self) -> None:
        from . import recurrent_states

        recurrent_states.copy_with_fewer_programs()
        recurrent_states.empty_rings_of_checkpoints(self.model_runner)

    def _prepare_speculation(self) -> None:
        from ..speculation import graphs, resting_head
        from ..speculation.masks import MaskApplier
        from ..speculation.verification import MatchingVerifier

        graphs.capture_fewer()
        runner = self.model_runner
        runner.rejection_sampler = MatchingVerifier(runner.sampler, runner.speculative_config, runner.device)
        runner.structured_outputs_worker = MaskApplier(runner.vocab_size, runner.decode_query_len)
        # The model's own steps describe only the blocks that a row does not share, and a draft head needs them all.
        runner.speculator.can_reuse_target_attn_metadata = False
        if speculation.drafts_with_head(self.vllm_config):
            graphs.capture_fewer_for(runner.speculator)
            resting_head.let_it_rest(runner)
        if self.vllm_config.use_replayssm_trackers and current_platform.is_device_capability(90):
            from ..speculation import delta_rule

            delta_rule.replace_vllms()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint without a draft head leaves the old one in place, whose drafts are used while they pay."""
        config, path = self.vllm_config, kwargs.get("weights_path")
        if path and speculation.drafts_with_head(config):
            # vLLM loads the head too, and fails for want of its tensors, if it names the same checkpoint as the model.
            has_head = weight_files.holds_draft_head(Path(path), config)
            config.speculative_config.draft_model_config.model = config.model_config.model if has_head else ""
        super().reload_weights(*args, **kwargs)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """vLLM refuses a hybrid model whose cache has fewer blocks than `max_num_seqs`, as a large model's does.

        Each running row holds a block, so no step can have more rows than that. It is the number to check.
        """
        kind = type(self.vllm_config.compilation_config)
        resolve = kind.resolve_cudagraph_mode_and_sizes

        def with_the_rows_that_fit(*args: Any, max_num_reqs: int, **kwargs: Any) -> Any:
            return resolve(*args, max_num_reqs=min(max_num_reqs, kv_cache_config.num_blocks), **kwargs)

        if not (kv_cache_config.has_mamba_layers and versions.runs_every_kind_of_model_fast()):
            super().initialize_from_config(kv_cache_config)
            return
        with patch.object(kind, "resolve_cudagraph_mode_and_sizes", with_the_rows_that_fit):
            super().initialize_from_config(kv_cache_config)

    def _attention_backend(self) -> type:
        from .split_limit import SplitLimitBackend

        return SplitLimitBackend


class SharingGpuRank(GpuRank):
    """A rank with shared attention, for each kind of layer that suits it and passes its check."""

    _sharing: Sequence[Any] = ()  # for each kind of layer that shares, the builder that plans its steps
    _objection: str | None = None

    def compile_or_warm_up_model(self) -> Any:
        """By now the cache exists, and no CUDA graph has been captured for it."""
        if self._objection:
            return super().compile_or_warm_up_model()
        from ..shared_attention import plain_graphs, startup

        self._sharing, self._objection = startup.turn_on(self.model_runner)
        # The second graphs must be there when vLLM measures what is left for the cache.
        with plain_graphs.captured_too(self.model_runner, [builder.plan for builder in self._sharing if builder.plan]):
            return super().compile_or_warm_up_model()

    def objection_to_shared_attention(self) -> str | None:
        """Why this rank uses vLLM's attention for every layer, or None if it shares."""
        return self._objection

    def shared_attention_steps(self) -> list[int]:
        """For each kind of layer that shares, how many steps have had enough in common."""
        return [builder.shared_steps for builder in self._sharing]

    def _attention_backend(self) -> type:
        try:
            from ..shared_attention.backend import SharedAttentionBackend
        except (ImportError, AttributeError) as error:
            self._objection = f"shared attention cannot be loaded: {in_brief(error)}"
            return super()._attention_backend()
        return SharedAttentionBackend
