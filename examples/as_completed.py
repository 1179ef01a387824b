"""Take outputs as they finish, from a lazy source. Start `promptmill serve --model ...` first."""

from promptmill import Client, SamplingParams

prompts = (f"Count from {n}: {n}, {n + 1}," for n in range(5))
params = (SamplingParams(temperature=0, max_tokens=10 - 2 * n) for n in range(5))

with Client() as client:
    for index, output in client.as_completed(prompts, params):
        print(f"{index}: {output.outputs[0].text!r}")
