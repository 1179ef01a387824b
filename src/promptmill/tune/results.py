"""What has been found so far. A report can be made of it at any moment."""

from dataclasses import dataclass, field

from .agreement import Agreement
from .candidates import Candidate
from .speed import Speed

NOISE = 1.03  # A setting that is faster by less than this may be no faster.


@dataclass
class Result:
    """Of one candidate. It has a `speed`, an `error`, or both if it failed while its answers were compared."""

    candidate: Candidate
    is_exact: bool | None = None  # whether it changes the answers only by rounding; None until that is known
    gpus: int = 0
    start_s: float = 0.0
    speed: Speed | None = None
    agreement: Agreement = field(default_factory=Agreement)
    error: str | None = None
    change: str | None = None  # how it changes the answers, if it is not exact

    @property
    def seconds(self) -> float:
        """Estimate the time for the whole input, with the start."""
        assert self.speed
        return self.start_s + self.speed.running_s


@dataclass
class Findings:
    """The first of `results` is the baseline's."""

    rows: int = 0
    sample_rows: int = 0
    results: list[Result] = field(default_factory=list)
    skipped: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def gains(self, result: Result) -> bool:
        """Whether it is clearly faster than the baseline."""
        ours, baseline = result.speed, self.results[0].speed
        return bool(ours and baseline and not result.error and ours.running_s * NOISE < baseline.running_s)

    def combinations(self) -> list[Candidate]:
        """The best of each kind that gains; and the same of the exact ones, if those are several too."""
        gaining = [each for each in self.results if each.candidate.kind and self.gains(each)]
        combinations: dict[tuple[str, ...], Candidate] = {}
        for results in (gaining, [each for each in gaining if each.is_exact]):
            best = {each.candidate.kind: each.candidate for each in sorted(results, key=lambda each: -each.seconds)}
            if len(best) > 1:
                words = tuple(word for kind in sorted(best) for word in best[kind].words)
                combinations[words] = Candidate(" + ".join(best[kind].name for kind in sorted(best)), words)
        return list(combinations.values())

    def fastest_exact(self) -> Result:
        """The baseline, unless another gains on it by more than its start takes longer."""
        gaining = [each for each in self.results if each.is_exact and self.gains(each)]
        return min([self.results[0], *gaining], key=lambda each: each.seconds)

    def fastest_lossy(self) -> Result | None:
        """Return the fastest setting that changes the answers, even if it does not gain on the baseline."""
        lossy = [each for each in self.results if each.is_exact is False and each.speed and not each.error]
        return min(lossy, key=lambda each: each.seconds, default=None)
