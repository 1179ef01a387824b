"""How many requests a worker asks for."""

from promptmill.protocol.prefix import prefix_key
from promptmill.protocol.rows import Request
from promptmill.worker.credit import MOST_SLOW_DOWNLOADS, Credit
from promptmill.worker.engines import EngineInfo, Load


def limit(downloading, slowly):
    info = EngineInfo(1024, 8, 2048, has_chat_template=True, default_sampling_params={})
    load = Load(1, sequences=8, running=8, cache_usage=0.5, downloading=downloading, downloading_slowly=slowly)
    return Credit(info).limit(load, active=8 + downloading, finished=0, now=1.0)


def test_only_a_slow_download_makes_room_for_another_request_and_only_up_to_a_bound():
    assert limit(downloading=20, slowly=0) == limit(0, 0)
    assert limit(downloading=20, slowly=15) == limit(0, 0) + 15
    assert limit(downloading=5000, slowly=5000) == limit(0, 0) + MOST_SLOW_DOWNLOADS


def test_an_idle_worker_asks_for_more_requests_where_they_share_a_prefix():
    def limit_after(prompts):
        credit = Credit(EngineInfo(8192, 1024, 16_384, has_chat_template=True, default_sampling_params={}))
        credit.note_requests([Request(0, prefix_key(prompt), 4, prompt) for prompt in prompts])
        return credit.limit(Load(0, sequences=0, running=0, cache_usage=0.0), active=0, finished=0, now=1.0)

    rubric, texts = b"r" * 1600, [b"%03d " % number * 100 for number in range(40)]
    assert limit_after(text + rubric for text in texts) == 81
    # A fifth of each prompt is new, so about five times as many fill the same steps.
    assert 4 * 81 < limit_after(rubric + text for text in texts) < 6 * 81
