"""Draw docs/performance.svg from the published figures. It needs matplotlib."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from .results import PUBLISHED, median_seconds, read

PICTURE = Path(__file__).parents[2] / "docs" / "performance.svg"
CASES = {"8b": ["docs", "samples", "judge", "chat", "short", "reason"], "0.6b": ["short", "label", "long"]}
BAR = 0.38


def main() -> None:
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": 0, "axes.spines.right": 0})
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (model, cases) in zip(figure.subplots(1, len(CASES)), CASES.items(), strict=True):
        runs = read(PUBLISHED / f"{model}.jsonl")
        theirs, ours = ([median_seconds(runs[model, case, system]) for case in cases] for system in ("llm", "pool"))
        rows = range(len(cases))
        axes.barh([row - BAR / 2 for row in rows], theirs, BAR, color="#a8adb4", label="LLM.generate")
        bars = axes.barh([row + BAR / 2 for row in rows], ours, BAR, color="#1f6fb5", label="promptmill")
        axes.bar_label(bars, [f"{their / our:.2f}x" for their, our in zip(theirs, ours, strict=True)], padding=3)
        axes.set_yticks(rows, cases)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set(title=f"{model} on one H100", xlabel="Seconds (less is better)")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(PICTURE, metadata={"Date": None})


if __name__ == "__main__":
    main()
