import re

from tests.promises.codes import codes_in_the_source
from tests.promises.surface import RECORD, surface
from tests.support import ROOT


def test_nothing_public_is_removed_or_changed_and_nothing_is_added_by_accident(shell):
    now, recorded = surface(shell), set(RECORD.read_text().splitlines())
    assert sorted(recorded - now) == [], "programs rely on these, so they must stay"
    assert sorted(now - recorded) == [], "to promise these too, run `python -m tests.promises.surface`"


def test_the_manual_lists_every_error_code():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert codes_in_the_source() - set(re.findall("`([a-z_]+)`", manual)) == set()
