"""What the pipelines' tests share. The simulated engine answers with the words of the prompt's last turn."""

from contextlib import contextmanager

from tests.support import wait_until


def questions(count):
    return [{"question": f"question {number}"} for number in range(count)]


async def echo(llm, row):
    return {"answer": (await llm.chat(row["question"])).text}


def column(rows, name):
    return [row[name] for row in rows]


def codes(rows):
    return [row["error"] and row["error"]["code"] for row in rows]


def _answered(pool):
    totals = pool.status()["totals"]
    return totals["completed"] + totals["failed"]


@contextmanager
def engines_answer(pool, count):
    """By the workers' own count, which comes with their heartbeats. The pool must be the test's own."""
    before = getattr(pool, "answered_so_far", 0)
    yield
    pool.answered_so_far = before + count
    wait_until(lambda: _answered(pool) >= before + count, 10)
    assert _answered(pool) == before + count
