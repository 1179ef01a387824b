"""Who sees and does what: tokens, tenants, a proxy, and pages of other sites."""

import time

import pytest

from promptmill import Client
from promptmill.protocol import keys
from tests.dashboard.proxy import other_site, tls_proxy
from tests.support import read_rows

NAMES = ".job [data-name]"


def token_of(farm, name):
    return keys.read(farm.key(name), "client", "worker", "admin").token


@pytest.mark.slow
def test_a_tenant_sees_who_is_signed_in_and_each_figures_scope_and_signing_out_clears_the_page(page, farm, shell):
    ann, bob = (shell.enter_context(Client(farm.address, key=farm.key(name))) for name in ("ann", "bob"))
    mine = ann.submit(["a secret"], name="of the lab")
    theirs = bob.submit(["a", "b"], name="of the shop", model="absent")
    shell.callback(mine.delete)
    shell.callback(theirs.delete)
    page.open(farm.api.url)
    page.sign_in("wrong")
    page.shows("#trouble", "not one of this pool's")
    assert not page.texts("main")
    page.sign_in(token_of(farm, "ann"))
    page.shows("#caller", r"Signed in as ann \(tenant lab\)")
    page.lists(NAMES, ["of the lab"])
    page.lists("#backlog", ["0"])
    scopes = [scope.partition(",")[0] for scope in page.texts("small")]
    assert scopes == ["Whole pool", "Tenant lab", *["Whole pool"] * 4, "Tenant lab"]
    page.open(f"{farm.api.url}/#job={theirs.status()['id']}")
    page.shows("#no-job")
    page.click("#back")
    page.click(NAMES)
    page.shows(".row", "a secret")

    page.click("#sign-out")
    for _ in range(2):
        page.shows("#token")
        assert "of the lab" not in page.browser.page_source and "a secret" not in page.browser.page_source
        assert page.run("return sessionStorage.length") == 0
        page.browser.back()

    page.open(farm.api.url)
    page.sign_in(token_of(farm, "admin"))
    page.shows("#caller", "all tenants")
    page.lists(NAMES, ["of the shop", "of the lab"])
    page.lists("#backlog, #backlog-scope", ["2", "Whole pool, 0 live calls included"])
    page.click("#sign-out")


@pytest.mark.parametrize("way", ["revoked", "signed-out"])
def test_a_token_that_is_given_up_clears_the_page_also_when_the_next_page_is_slow_to_come(page, farm, shell, way):
    loads = []

    def delay_later_loads(path):
        if path == "/pool/":
            loads.append(path)
            time.sleep(2.5 if len(loads) > 1 else 0)  # longer than two polls

    farm.folder.add(way, "client", "visitors")
    page.open(shell.enter_context(tls_proxy(shell.folder, farm.api.url, "/pool", delay_later_loads)))
    page.sign_in(token_of(farm, way))
    page.shows("#caller", way)
    if way == "revoked":
        farm.folder.revoke(way)
        page.shows("#trouble", "revoked")
    else:
        page.click("#sign-out")
    page.shows("#token")
    assert "visitors" not in page.browser.page_source
    assert (len(loads), page.script_errors()) == (2, [])


def test_everything_works_behind_a_proxy_with_tls_and_a_path_prefix(page, farm, shell):
    url = shell.enter_context(tls_proxy(shell.folder, farm.api.url, "/teams/pool"))
    client = shell.enter_context(Client(farm.address, key=farm.key("ann")))
    job = client.open_job("proxied")
    job.add(["over tls"])
    page.open(f"{url}#job={job.status()['id']}")
    page.sign_in(token_of(farm, "ann"))
    page.shows(".row", "answered.*over tls")
    assert [row["text"] for row in read_rows(page.download("jsonl"))] == ["over tls"]
    for button, state in [("#cancel", "cancelled"), ("#retry", "running")]:
        page.click(button)
        page.shows("#summary .badge", state)
    page.click("#delete")
    page.click("#yes")
    page.shows("#no-jobs")
    assert client.jobs() == []
    loaded = page.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(each.startswith(url) for each in loaded)
    page.click("#sign-out")
    page.shows("#token")
    assert page.browser.current_url == url


def test_another_site_can_link_to_a_job_but_can_neither_act_on_it_nor_start_its_download(page, api, shell):
    job = api.client.open_job("wanted")
    job_id = job.status()["id"]
    path = f"{api.url}/dashboard/jobs/{job_id}"
    download = api.http.post(f"{path}/download?format=csv").json()["url"]
    html = f"""<form method=post action={path}/cancel><button id=cancel>cancel</button></form>
        <a id=download href="{api.url}/{download}">download</a> <a id=link href="{api.url}/#job={job_id}">link</a>"""
    site = shell.enter_context(other_site(html))
    for button in ("#cancel", "#download"):
        page.open(site)
        page.click(button)
        page.shows("body", "pages of other sites may not")
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": site}):
        for method, ending in [("POST", "/cancel"), ("POST", "/retry"), ("DELETE", ""), ("GET", "/rows")]:
            assert api.http.request(method, path + ending, headers=headers).status_code == 403
    page.open(site)
    page.click("#link")
    page.shows("#summary", r"wanted\s+running")
