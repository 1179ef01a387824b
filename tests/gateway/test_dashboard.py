import re

from promptmill import Client
from tests.gateway.browser import chromium
from tests.gateway.rig import Parts, line
from tests.support import wait_until

MARKUP = "<img src=x onerror=alert(1)>"
# In one step, since the page may remove a node between finding it and reading it.
_TEXTS = "return [...document.querySelectorAll(arguments[0])].filter(n => n.checkVisibility()).map(n => n.innerText)"
_CURVE = "return document.querySelector('.curve').getAttribute('points')"


def test_the_dashboard_follows_a_pool_from_empty_to_busy_to_failures_to_offline(shell):
    parts = Parts(shell, "--connect-timeout", 5)
    api, browser = parts.api, shell.enter_context(chromium(shell.folder))

    def every(selector):
        return browser.find_elements("css selector", selector)

    def shows(selector, pattern):
        wait_until(lambda: any(re.search(pattern, text) for text in browser.execute_script(_TEXTS, selector)))

    browser.get(api.url)
    shows("#no-jobs", "No jobs yet")
    shows("#no-workers", "No worker")

    batch = api.submit([line(str(n), ignore_eos=True, max_tokens=20) for n in range(5000)])
    shows(".job", "waiting for a worker with echo")
    parts.start_worker("--step-ms", 10, "--max-num-seqs", 8)
    shows(".job", r"[1-9]\d* of 5,000[^$]*left")
    shows(".worker", r"ready\s+8 running")
    shows("#speed", "^[1-9]")
    heights = {point.split(",")[1] for point in browser.execute_script(_CURVE).split()}
    assert len(heights) > 1
    assert not every("#no-jobs")[0].is_displayed()
    api.ended(api.openai.batches.cancel(batch.id))

    with Client(parts.address) as client:
        client.submit(["a"], name=MARKUP).wait()
        odd = client.submit("", metadata={(1, 2): "a tuple for a key"})
        assert api.http.get(f"/dashboard/jobs/{odd.status()['id']}/failures").json()["rows"]
        odd.delete()
    shows(".job strong", re.escape(MARKUP))
    api.ended(api.submit([line(MARKUP, max_tokens=0), *[b"no"] * 29]))
    shows("[data-failed]", "30 failed")
    every("[data-failed]")[0].click()
    shows("tbody tr", re.escape(MARKUP) + r"\s+HTTP 400\s+max_tokens")
    every("[data-more]")[0].click()
    wait_until(lambda: len(every("tbody tr")) == 30)
    assert not every("main img")

    loaded = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(url.startswith(api.url) for url in loaded)
    assert browser.get_log("browser") == []

    parts.kill_broker()
    shows("#trouble", "broker")
    parts.start_broker()
    shows("#link", "connected")
