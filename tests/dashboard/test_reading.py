"""The page can be read: on a phone, and in either theme."""

import pytest

from tests.gateway.rig import line
from tests.support import sentences

MODEL = "an-organisation-with-a-long-name/A-Model-Of-235B-A22B-Instruct-2507-FP8-dynamic"
SHARDS = [f"nightly_synthetic_preference_data_for_the_reward_model_2026_12_29_shard_{n:05}" for n in range(5)]
STATES = ("ready", "waiting", "failed", "finished")  # one for each colour

# The text that is cut off by its own box or by the screen.
_CUT_OFF = """
return [...document.querySelectorAll("body *:not(svg *)")].filter((node) => node.checkVisibility() && node.innerText)
  .filter((node) => node.scrollWidth > node.clientWidth + 1 || node.getBoundingClientRect().right > arguments[0])
  .map((node) => node.innerText);
"""
# WCAG's ratio for each text, against the backgrounds behind it. A canvas mixes them, and reads any form of colour.
_CONTRASTS = """
const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
function luminance(colours) {
  for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim());
return [...document.querySelectorAll("body *:not([aria-disabled=true])")]
  .filter((node) => node.checkVisibility() && hasText(node)).map((node) => {
    const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
    const pair = [luminance(behind(node)), luminance([...behind(node), ink])];
    return [node.textContent, Math.max(...pair) / Math.min(...pair)];
  });
"""


@pytest.mark.slow
def test_on_a_phone_long_names_and_causes_are_whole(page, api):
    for name in SHARDS:
        api.client.submit(["a"], name=name, model=MODEL)
    api.ended(api.submit([line("an_id_" * 20, max_tokens=0), line("link", "https://example.org/" + "x" * 300)]))
    page.set_width(360)
    page.open(api.url)
    page.shows("#backlog-note", "5 have no worker")
    assert page.texts(".job [data-name]")[:5] == SHARDS[::-1]
    assert page.run(_CUT_OFF, 360) == []

    page.click(".job:last-child [data-name]")
    page.shows(".cause", "max_tokens")
    page.shows(".row", "example.org")
    assert page.run(_CUT_OFF, 360) == []
    assert min(page.node(f"{each} .text").size["width"] for each in (".cause", ".row")) > 280


def test_on_a_phone_the_end_of_a_list_has_a_pager_that_leads_to_the_top_of_the_next_page(page, api):
    for number in range(50):
        api.client.submit([], name=f"empty-{number}")
    api.client.submit(sentences(60), name="sixty").wait()
    page.set_width(360, 640)
    page.open(api.url)
    page.click("#jobs + .pager button:last-child")
    page.lists(".job [data-name]", ["empty-0"])
    page.click("#jobs + .pager button:first-child")
    page.shows(".job", "sixty")
    page.click(".job [data-name]")
    page.click("#rows + .pager button:last-child")
    page.lists(".row:first-child [data-where]", ["index 25"])
    assert 0 < page.run("return document.querySelector('.row').getBoundingClientRect().top") < 640


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_aa_asks_for(page, api, theme):
    api.client.submit(["a"], name="waits", model="absent")
    api.client.submit(["a", "a b", ""], {"max_tokens": 1}, name="mixed").wait()
    api.ended(api.submit([]))
    page.set_theme(theme)
    page.open(api.url)
    for state in STATES:
        page.shows(".badge", state)
    ratios = page.run(_CONTRASTS)
    page.click(".job [data-failed]:not([hidden])")
    page.shows(".cause")
    ratios += page.run(_CONTRASTS)
    assert len(ratios) > 50
    assert [(text, ratio) for text, ratio in ratios if ratio < 4.5] == []
