"""What an engine's cores report after each step. With expert parallelism, each data-parallel rank has its own."""

from typing import Any


class Steps:
    """The ranks' last reports, taken together."""

    def __init__(self, ranks: int = 1) -> None:
        self.count = 0
        self.running = 0
        self.cache_usage = 0.0
        self._ranks = ranks
        self._last: dict[int, tuple[int, float]] = {}

    def note(self, rank: int, stats: Any) -> None:
        """Take one of vLLM's `SchedulerStats`. The ranks' caches are equal, so their usage is averaged."""
        self._last[rank] = stats.num_running_reqs, stats.kv_cache_usage
        self.count += 1
        self.running = sum(running for running, _ in self._last.values())
        self.cache_usage = sum(usage for _, usage in self._last.values()) / self._ranks
