"""How many requests a worker asks for while some of them wait for downloads."""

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
