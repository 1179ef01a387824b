"""Sample, load new weights, and sample again.

python examples/rl_loop.py checkpoints/step-1 checkpoints/step-2
"""

import sys

from promptmill import Pool, SamplingParams

PROMPTS = ["2 + 2 =", "7 * 6 ="]
ROLLOUTS = SamplingParams(n=4, max_tokens=4, logprobs=0)

with Pool("Qwen/Qwen3-8B") as pool:
    for step, checkpoint in enumerate(sys.argv[1:], 1):
        pool.reload_weights(checkpoint, f"step-{step}")
        for output in pool.generate(PROMPTS, ROLLOUTS):
            print(output.weight_version, [sample.cumulative_logprob for sample in output.outputs])
        # Your trainer learns from the rollouts here, and saves the next checkpoint.
