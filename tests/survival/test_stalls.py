"""When an engine counts as hung, with a timeout of a second and a look every second."""

import pytest

from promptmill.worker.stall_watch import StallWatch

IDLE, BUSY = False, True


@pytest.mark.parametrize(
    ("looks", "stalled_at"),
    [
        ([(0, BUSY)] * 4, [2, 3]),
        ([(0, IDLE)] * 4, []),
        ([(0, BUSY), (1, BUSY), (2, BUSY), (3, BUSY)], []),
        ([(7, IDLE), (7, BUSY), (7, BUSY), (7, BUSY)], [3]),
        ([(7, BUSY), (7, IDLE), (7, BUSY), (7, BUSY), (7, BUSY)], [4]),
    ],
    ids=["hung", "idle", "stepping", "work that came since the last look", "a pause"],
)
def test_only_time_with_work_and_no_step_counts(looks, stalled_at):
    watch = StallWatch(timeout_s=1)
    verdicts = [watch.has_stalled(steps, now, has_work=has_work) for now, (steps, has_work) in enumerate(looks)]
    assert [now for now, stalled in enumerate(verdicts) if stalled] == stalled_at
