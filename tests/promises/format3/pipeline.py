from pathlib import Path


def shout(text):
    Path("a-step-ran").touch()
    return text.upper()


async def steps(llm, row):
    answer = await llm.chat(f"Say {row['text']}", n=2)
    label = await llm.choose(f"Say if it is good: {answer.text}", ["Yes", "No"])
    return {"loud": await llm.step(shout, answer.text), "choices": sorted(label.probs)}
