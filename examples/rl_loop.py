"""Sample, load new weights, and sample again. Start `promptmill serve --model ...` first.

python examples/rl_loop.py checkpoints/step-1 checkpoints/step-2
"""

import sys

from promptmill import Client, SamplingParams

PROMPTS = ["2 + 2 =", "7 * 6 ="]
ROLLOUTS = SamplingParams(n=4, max_tokens=4, logprobs=0)

with Client() as client:

    def sample() -> None:
        samples = [sample for output in client.generate(PROMPTS, ROLLOUTS) for sample in output.outputs]
        versions = {span.version for sample in samples for span in sample.weight_versions}
        print(f"{len(samples)} rollouts from {versions}")

    sample()
    for step, checkpoint in enumerate(sys.argv[1:], 1):
        # A trainer would score the rollouts here and save `checkpoint`. If it shares the GPUs, call
        # client.sleep(2) before it runs, and client.wake_up() after the reload.
        client.reload_weights(checkpoint, f"step-{step}")
        sample()
