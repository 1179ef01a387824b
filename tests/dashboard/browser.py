"""The dashboard as an operator meets it: in Chromium, which can reach nothing but loopback."""

import contextlib
import os
import re
import shutil
import time

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

from tests.support import wait_until

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server", "--window-size=1280,1000"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# In one step, since the page may remove a node between finding it and reading it.
_TEXTS = "return [...document.querySelectorAll(arguments[0])].filter(n => n.checkVisibility()).map(n => n.innerText)"
_HOLD_READS = """const real = fetch;
window.fetch = (url, options) => {
  if (options.method === "GET") return new Promise(() => {});
  return (window.fetch = real)(url, options);
}"""


@contextlib.contextmanager
def chromium(folder):
    driver = shutil.which("chromedriver")
    assert driver, "run scripts/install dev"  # or else Selenium would try to download one
    options = webdriver.ChromeOptions()
    for flag in (*_FLAGS, f"--user-data-dir={folder / 'chromium'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.accept_insecure_certs = True  # the tests' proxy signs its own
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, downloads):
        self.browser, self.run, self._downloads = browser, browser.execute_script, downloads
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(downloads)})

    def open(self, url):
        """As a new page, also where only the fragment differs."""
        self.browser.get("about:blank")
        self.browser.get(url)

    def node(self, selector):
        return wait_until(lambda: self.browser.find_elements("css selector", selector))[0]

    def texts(self, selector):
        time.sleep(0.05)  # Asking without a pause would keep the browser too busy to draw what is waited for.
        return self.run(_TEXTS, selector)

    def shows(self, selector, pattern="", timeout_s=30):
        """Waits for a visible node whose text matches, and returns the match."""

        def find():
            return next(filter(None, (re.search(pattern, text, re.DOTALL) for text in self.texts(selector))), None)

        try:
            return wait_until(find, timeout_s)
        except AssertionError:
            raise AssertionError(f"no {selector} shows {pattern!r} in: {self.texts('body')}") from None

    def lists(self, selector, expected):
        """Waits until the visible nodes have exactly these texts."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.texts(selector) == expected)
        assert self.texts(selector) == expected

    def click(self, selector):
        self.shows(selector)
        wait_until(lambda: self.node(selector).get_attribute("aria-disabled") != "true")
        self.node(selector).click()

    def double_click(self, selector, apart_s):
        ActionChains(self.browser).click(self.node(selector)).pause(apart_s).click().perform()

    def click_unseen(self, selector, meanwhile):
        """Presses a button just after something has happened that the page has yet to learn."""
        self.run(_HOLD_READS)
        meanwhile()
        self.click(selector)

    def choose(self, selector, value):
        self.shows(selector)
        Select(self.node(selector)).select_by_value(value)

    def press(self, keys):
        self.browser.switch_to.active_element.send_keys(keys)

    def focus(self, selector):
        self.shows(selector)
        self.run("arguments[0].focus()", self.node(selector))

    def focused(self):
        return self.run("return document.activeElement.id || document.activeElement.innerText")

    def sign_in(self, token):
        self.shows("#token")
        self.node("#token").send_keys(token + "\n")

    def download(self, extension):
        self.choose("#format", extension)
        self.click("#download")
        # The browser reserves the name with an empty file, and then renames the whole download to it.
        files = self._downloads.glob
        return wait_until(lambda: next((file for file in files(f"*.{extension}") if file.stat().st_size), None))

    def set_theme(self, theme):
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def set_width(self, pixels, height=900):
        metrics = {"width": pixels, "height": height, "deviceScaleFactor": 1, "mobile": pixels < 800}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def script_errors(self):
        return [entry for entry in self.browser.get_log("browser") if entry["source"] != "network"]
