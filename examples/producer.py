"""Publish work to a stored job, which consumer.py reads. Either may start first, or be run again."""

from promptmill import Client, SamplingParams

ORDERS = {"monday": ["tea", "soup"], "tuesday": ["rice"]}

with Client() as client:
    job = client.open_job("recipes")
    for day, dishes in ORDERS.items():
        prompts = [f"How to make {dish}:" for dish in dishes]
        # With a key, adding the same day again adds nothing.
        print(day, job.add(prompts, SamplingParams(max_tokens=8), key=day, metadata=dishes))
    job.close()
