"""Follow the job that producer.py fills, and free each row once it is handled."""

from promptmill import Client

with Client() as client:
    job = client.open_job("recipes")
    for output in job.results(order="finished"):
        print(f"{output.metadata}: {output.outputs[0].text!r}")
        job.trim(output.cursor)
