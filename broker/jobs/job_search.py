"""Finding stored jobs by name and state, a page at a time."""

from typing import Any

from promptmill.protocol.messages import ListJobs

from ..status import state_of
from .stored import StoredJobs


def search(stored: StoredJobs, call: ListJobs) -> dict[str, Any]:
    """The jobs that are not over come first, and within either kind the newest."""
    found = [record for record in reversed(stored.records.values()) if call.tenant in (None, record.tenant)]
    for word in call.words.casefold().split():
        found = [record for record in found if word in (record.name or "").casefold()]
    if call.state in ("running", "waiting"):
        found = [record for record in found if record.id in stored.feeders]
        found = [record for record in found if stored.is_waiting(record) == (call.state == "waiting")]
    elif call.state:
        found = [record for record in found if (record.halted or state_of(record)) == call.state]
    else:
        found.sort(key=lambda record: record.id not in stored.feeders)
    page = found[call.offset : call.offset + call.limit]
    return {"jobs": [stored.describe(record) for record in page], "matches": len(found)}
