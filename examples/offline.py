"""Generate from a list of prompts, on every GPU.

python examples/offline.py --model Qwen/Qwen3-8B --tp 2 --gpu-memory-utilization 0.85 --dtype bfloat16
"""

import argparse

from promptmill import Pool, SamplingParams

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
parser.add_argument("--dtype", default="auto")
args = parser.parse_args()

prompts = ["The capital of France is", "The largest planet is", "Water boils at"]
with Pool(
    args.model, tensor_parallel_size=args.tp, gpu_memory_utilization=args.gpu_memory_utilization, dtype=args.dtype
) as pool:
    for output in pool.generate(prompts, SamplingParams(temperature=0, max_tokens=8)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
