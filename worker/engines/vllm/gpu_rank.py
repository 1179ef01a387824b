"""vLLM's class for one rank on a GPU, with shared attention. vLLM imports it by name, in the rank's process."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from .failure_causes import in_brief


class GpuRank(Worker):  # type: ignore[misc]
    """A user's `worker_extension_cls` is mixed into this class, as it would be into vLLM's."""

    _sharing: Any = None  # the builder that shares, or the reason why none does

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Register our backend first, since each layer chooses one as it is made."""
        try:
            from .shared_attention import startup

            startup.register()
        except (ImportError, AttributeError) as error:
            self._sharing = f"shared attention cannot be loaded: {in_brief(error)}"
        super().load_model(*args, **kwargs)

    def compile_or_warm_up_model(self) -> Any:
        """By now the cache exists, and no CUDA graph has been captured for it."""
        if self._sharing is None:
            from .shared_attention import startup

            self._sharing = startup.turn_on(self.model_runner)
        times = super().compile_or_warm_up_model()
        if not isinstance(self._sharing, str):
            from .shared_attention.plain_graphs import add_plain_graphs

            add_plain_graphs(self.model_runner, self._sharing.plan)
        return times

    def objection_to_shared_attention(self) -> str | None:
        """Why this rank uses vLLM's attention, or None if it shares."""
        return self._sharing if isinstance(self._sharing, str) else None

    def shared_attention_steps(self) -> int:
        """How many steps have had enough in common for shared attention."""
        return 0 if isinstance(self._sharing, str) else int(self._sharing.shared_steps)
