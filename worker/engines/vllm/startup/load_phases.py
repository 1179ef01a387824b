"""The phases of vLLM's start, by what it logs. They pass in its own processes, which tell us nothing else.

Importing this does not import vLLM.
"""

from promptmill.protocol.messages import Phase

# A phase begins at a line with one of its texts. Which of them appear depends on the version and the model runner.
SIGNS: dict[Phase, tuple[str, ...]] = {
    "loading weights": ("Starting to load model", "Loading model from scratch"),
    "compiling": ("Starting torch.compile", "for vLLM's torch.compile", "Dynamo bytecode transform time"),
    "capturing graphs": ("Capturing CUDA graphs", "Profiling CUDA graph memory"),
    "warming up": ("Loading weights took", "Model loading took", "torch.compile took", "Graph capturing finished"),
}


def phase_begun_by(line: str) -> Phase | None:
    """None for most lines."""
    return next((phase for phase, texts in SIGNS.items() if any(text in line for text in texts)), None)
