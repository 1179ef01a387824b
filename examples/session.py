"""Feed a running pool from one thread, and read from another. Start `promptmill serve --model ...` first."""

import threading

from promptmill import Client, SamplingParams

TOPICS = ["rain", "trains", "bread", "the moon"]

with Client() as client, client.session() as session:

    def feed() -> None:
        for topic in TOPICS:
            session.add(f"A short poem about {topic}:", SamplingParams(max_tokens=8))

    threading.Thread(target=feed).start()
    read = 0
    while read < len(TOPICS):
        for output in session.get():
            read += 1
            print(f"{TOPICS[output.index]}: {output.outputs[0].text!r}")
