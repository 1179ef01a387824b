"""The baseline with no broker: rows are dealt to the engines round robin, in file order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from promptmill.worker.engines.sim import batching

from .workloads import Machine, Prompt


@dataclass
class Tally:
    """What a job cost, on a fixed split or on a pool."""

    time_s: float
    busy_s: list[float]  # of each engine
    prompt_tokens: int
    cached_tokens: int

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def mean_busy(self) -> float:
        return sum(self.busy_s) / len(self.busy_s) / self.time_s

    @property
    def least_busy(self) -> float:
        return min(self.busy_s) / self.time_s


def fixed_split(prompts: Iterable[Prompt], machines: Sequence[Machine]) -> Tally:
    options = [machine.options for machine in machines]
    cores = [batching.SimCore(o.max_num_seqs, o.max_num_batched_tokens, o.kv_tokens) for o in options]
    tally = Tally(0.0, [0.0] * len(cores), 0, 0)

    def step(engine: int) -> None:
        tally.busy_s[engine] += cores[engine].begin_step() * machines[engine].slowdown
        for sequence in cores[engine].end_step():
            tally.prompt_tokens += len(sequence.prompt)
            tally.cached_tokens += sequence.cached_tokens

    for row, prompt in enumerate(prompts):
        engine = row % len(cores)
        cores[engine].add(batching.Sequence(row, prompt.tokens, prompt.answer_tokens), prompt.samples)
        # No step admits more than this, so the engine runs as if it had its whole share from the start.
        while len(cores[engine].waiting) > options[engine].max_num_seqs:
            step(engine)
    for engine, core in enumerate(cores):
        while core.waiting or core.running:
            step(engine)
    tally.time_s = max(tally.busy_s)
    return tally
