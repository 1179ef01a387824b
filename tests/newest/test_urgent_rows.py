"""On vLLM's real scheduler, an urgent row passes a full engine, and every row still reads its own tokens."""

import pytest

from promptmill.worker.engines.vllm.scheduling import shared_prefixes
from promptmill.worker.engines.vllm.scheduling.urgent_rows import URGENT
from tests.newest.cores import Core, Plan


@pytest.mark.parametrize("full", ["batch", "cache"])
@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_urgent_rows_end_before_any_row_of_a_full_engine(models, monkeypatch, kind, full):
    monkeypatch.setattr(shared_prefixes, "_GATHER_S", 0)
    plan = Plan(models[kind], {"max_num_seqs": 8} if full == "batch" else {})
    core = Core(plan, blocks=None if full == "batch" else {"dense": 200, "window": 600, "hybrid": 60}[kind])
    batch = [core.add([100 + number // 4] * 600 + [200 + number] * 200, max_tokens=60) for number in range(40)]
    for _ in range(10):
        core.step()
    assert core.scheduler.waiting

    urgent = [core.add([300 + number] * 900, max_tokens=4, priority=URGENT) for number in range(3)]
    for _ in range(16):
        core.step()
    assert all(row.is_finished() for row in urgent)
    assert core.preemptions and not any(row.is_finished() for row in batch)
    core.run()
    assert {row.num_output_tokens for row in batch} == {60}
