import pytest

from promptmill import SamplingParams
from promptmill.client.jobs.encoding import HEAD_START_ROWS, head_start, rows_of
from tests.support import wait_until

MANY = 4 * HEAD_START_ROWS


@pytest.mark.parametrize(("count", "words", "early"), [(MANY, 10, HEAD_START_ROWS), (MANY - 1, 10, 0), (MANY, 300, 0)])
def test_only_short_rows_of_a_long_list_skip_the_sort(count, words, early):
    prompts = [f"{number} {'word ' * words}" for number in range(count)]
    head, rest = head_start(rows_of(prompts, None, {}), count)
    assert len(head) == early
    assert [*head, *rest] == list(rows_of(prompts, None, {}))


def test_the_engines_work_while_a_long_list_is_still_encoded(pool):

    class SlowToEnd(list):
        def __iter__(self):
            yield from self[:-1]
            wait_until(lambda: any(job["completed"] for job in pool.status()["jobs"] if job["kind"] == "live"))
            yield self[-1]

    prompts = [f"prompt {number}" for number in range(MANY)]
    outputs = pool.generate(SlowToEnd(prompts), SamplingParams(max_tokens=1), use_tqdm=False)
    assert [output.prompt for output in outputs] == prompts
