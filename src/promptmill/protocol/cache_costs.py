"""What rows take of an engine's cache, where some layers keep only a window of tokens, or a state in their place."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from .rows import Count


@dataclass(frozen=True)
class CacheCosts:
    """The unit is a token in every attention layer. The defaults are those of a model that keeps every token."""

    window: Count = 0  # the tokens that a sequence keeps in a windowed layer, a few more than it attends to
    windowed_share: Annotated[float, Field(ge=0, le=1)] = 0.0  # of the attention layers
    state_tokens: Count = 0  # what one sequence's recurrent state takes

    def tokens(self, distinct_tokens: float, sequences: int, states: int) -> float:
        """What so many sequences take, which have `distinct_tokens` between them."""
        outside_windows = max(0.0, distinct_tokens - sequences * self.window)
        return distinct_tokens - self.windowed_share * outside_windows + states * self.state_tokens
