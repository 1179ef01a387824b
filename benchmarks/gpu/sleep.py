"""How much GPU memory a sleep frees, how long the controls take, and whether the answers survive them.

python -m benchmarks.gpu.sleep MODEL OTHER_WEIGHTS [OPTION=JSON ...]
"""

import json
import sys
import time
from collections.abc import Callable

from promptmill import Pool, SamplingParams

PROMPT = "The quick brown fox jumps over the lazy dog, and then"


def gpu_gib() -> float:
    try:
        import pynvml
    except ImportError:  # a rehearsal on a CPU
        return float("nan")
    pynvml.nvmlInit()
    return float(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / 2**30)


def main(model: str, other_weights: str, *pairs: str) -> None:
    options = {name: json.loads(value) for name, _, value in (pair.partition("=") for pair in pairs)}
    with Pool(model, **{"enable_sleep_mode": True} | options) as pool:

        def answer() -> tuple[list[int], float | None]:
            [sample] = pool.generate(PROMPT, SamplingParams(temperature=0, max_tokens=16, logprobs=0))[0].outputs
            return sample.token_ids, sample.cumulative_logprob

        first = answer()
        steps: dict[str, Callable[[], None]] = {
            "start": lambda: None,
            "`sleep(1)`": lambda: pool.sleep(1),
            "`wake_up()`": pool.wake_up,
            "`sleep(2)`": lambda: pool.sleep(2),
            "`wake_up()` from level 2": pool.wake_up,
            "`reload_weights`, other weights": lambda: pool.reload_weights(other_weights, "other"),
            "`sleep(2)` again": lambda: pool.sleep(2),
            "`reload_weights`, the first weights": lambda: pool.reload_weights(model, "first"),
            "`wake_up()` after that": pool.wake_up,
        }
        print("| After | Seconds | GPU memory in use, GiB | Answer |\n|---|---|---|---|")
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            seconds, used = time.perf_counter() - started, gpu_gib()
            verdict = "" if pool.is_sleeping() else "the same" if answer() == first else "differs"
            print(f"| {name} | {seconds:.1f} | {used:.1f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
