"""The dashboard with 20,000 jobs and a job of a million rows: how soon a page shows, and what it costs the broker.

Run it from the repository's root: python -m benchmarks.dashboard
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import httpx

from promptmill import Client, Job
from tests.dashboard.browser import Page, chromium

from .many_jobs import make_jobs
from .scale.memory import peaks_mib
from .served import Served, cpu_s, serve

LOADS = 5
WINDOW_S = 3
NO_PAGE = "no page"
# By the page's own clock, which starts with the navigation.
_NOTE_WHEN_SHOWN = """
(function look() {
  if (document.querySelector(".job, .row")?.checkVisibility()) window.shownMs = performance.now();
  else requestAnimationFrame(look);
})();
"""


def load_s(page: Page, url: str) -> float:
    """With an empty cache, until the first job or row is on the screen."""
    page.browser.execute_cdp_cmd("Network.clearBrowserCache", {})
    page.open(url)
    while not (shown_ms := page.run("return window.shownMs")):
        time.sleep(0.2)
    return float(shown_ms / 1000)


def print_loads(page: Page, views: dict[str, str], when: str) -> None:
    for name, url in views.items():
        times = [load_s(page, url) for _ in range(LOADS)]
        print(f"{when}, {name}: shown in {median(times):.2f} s, and at worst {max(times):.2f} s", flush=True)
    page.open("about:blank")


def look_at(page: Page, url: str | None) -> None:
    if url:
        load_s(page, url)
    else:
        page.open("about:blank")


def print_slowdown(page: Page, views: dict[str, str], served: Served, job: Job) -> None:
    """While the job runs, the views take turns with no page, so that all of them meet the same conditions."""
    rows, spent_s, broker = defaultdict[str, int](int), defaultdict[str, float](float), served.broker
    while job.status()["state"] == "running":
        for name, url in [pair for view in views.items() for pair in ((NO_PAGE, None), view)]:
            look_at(page, url)
            rows_before, before_s = job.status()["completed"], cpu_s(broker)
            time.sleep(WINDOW_S)
            if (status := job.status())["state"] != "running":
                break
            rows[name] += status["completed"] - rows_before
            spent_s[name] += cpu_s(broker) - before_s
    rates = {name: count / spent_s[name] for name, count in rows.items()}
    for name, rate in rates.items():
        change = f"{rate / rates[NO_PAGE] - 1:+.1%}, over {spent_s[name]:.1f} CPU seconds"
        print(f"running, {name}: {rate:,.0f} rows for each CPU second of the broker ({change})", flush=True)


def print_shares(page: Page, views: dict[str, str], served: Served, seconds: float) -> None:
    """With nothing else to do, the page's own cost shows. A broker that is always busy would lose that share."""
    for name, url in {NO_PAGE: None, **views}.items():
        look_at(page, url)
        before_s = cpu_s(served.broker)
        time.sleep(seconds)
        print(f"idle, {name}: the broker is busy for {(cpu_s(served.broker) - before_s) / seconds:.1%}", flush=True)
    page.open("about:blank")


def print_downloads(served: Served, job_id: str) -> None:
    with httpx.Client(base_url=str(served.url), trust_env=False, timeout=None) as http:
        for extension in ("jsonl", "csv", "parquet"):
            link = http.post(f"/dashboard/jobs/{job_id}/download", params={"format": extension}).json()["url"]
            began, first_s, size_bytes = time.monotonic(), 0.0, 0
            with http.stream("GET", link) as response:
                for part in response.raise_for_status().iter_bytes():
                    first_s, size_bytes = first_s or time.monotonic() - began, size_bytes + len(part)
            peak_mib = peaks_mib(served.process)[served.process.pid]
            print(
                f"{extension}: {size_bytes / 1e6:.0f} MB in {time.monotonic() - began:.0f} s, the first byte after "
                f"{first_s:.1f} s; the gateway's peak so far is {peak_mib:.0f} MiB",
                flush=True,
            )


def submit_large(client: Client, rows: int) -> Job:
    """One row in a hundred fails, and one in a thousand is cut off."""
    prompts = ("" if n % 100 == 0 else f"row {n}" + " long" * 9 * (n % 1000 == 1) for n in range(rows))
    client.pause_generation()
    job = client.submit(prompts, {"max_tokens": 4}, name="large")
    client.resume_generation()
    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement of the idle broker")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium(Path(folder)) as browser:
        page, state = Page(browser, Path(folder)), Path(folder, "state")
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _NOTE_WHEN_SHOWN})
        make_jobs(state, arguments.jobs)
        with serve(state, "--http", "127.0.0.1:0", "--step-ms", 0) as served, Client(served.address) as client:
            job = submit_large(client, arguments.rows)
            job_id = job.status()["id"]
            views = {
                "the jobs": str(served.url),
                "a search": f"{served.url}/#words=shard+7&state=finished",
                "the large job": f"{served.url}/#job={job_id}",
                "its cut-off rows": f"{served.url}/#job={job_id}&show=cut_off&start={arguments.rows // 2}",
            }
            print_loads(page, {name: views[name] for name in ("the jobs", "the large job")}, "running")
            print_slowdown(page, dict(list(views.items())[:3]), served, job)
            print_loads(page, views, "idle")
            print_shares(page, views, served, arguments.seconds)
            print_downloads(served, job_id)


if __name__ == "__main__":
    main()
