"""What the whole pool has done since this broker started."""

from promptmill.protocol.messages import Heartbeat, Tally


class Totals(Tally):
    def add(self, heartbeat: Heartbeat, before: Heartbeat) -> None:
        tally = heartbeat.tally
        self.completed += tally.completed
        self.failed += tally.failed
        self.prompt_tokens += tally.prompt_tokens
        self.cached_tokens += tally.cached_tokens
        # Tokens count as they are made, so that long answers do not show as bursts.
        growth = sum(heartbeat.unfinished_tokens.values()) - sum(before.unfinished_tokens.values())
        self.output_tokens += max(0, tally.output_tokens + growth)

    def describe(self) -> dict[str, int]:
        """Within what a message can carry, whatever a worker has claimed."""
        return {name: min(count, 2**62) for name, count in vars(self).items()}
