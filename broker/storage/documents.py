"""Small records with chunks of data attached, which the broker keeps for its clients without reading them.

The gateway's files and batches are documents, so a gateway needs no disk and any number can share a pool.
"""

import sqlite3
from typing import Any

from promptmill.errors import JobError
from promptmill.protocol import messages as m
from promptmill.protocol.keys import ADMIN

_SWEEP_CHUNKS = 8
_COLUMNS = "id, shelf, version, tenant, value"
_IN_SIGHT = "(expires_at is null or expires_at > :now) and (:tenant is null or tenant = :tenant)"


class Documents:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection
        self._may_have_expired = True

    def answer(self, call: m.DocumentCall, now: float) -> Any:
        values = vars(call) | {"now": now, "owner": call.tenant or ADMIN}
        match call:
            case m.PutDocument():
                self._put(call, values)
            case m.DeleteDocument():
                self._db.execute(f"update documents set expires_at = 0 where id = :id and {_IN_SIGHT}", values)
                self.look_for_expired()
            case m.ListDocuments():
                return self._list(call, values)
            case m.PutChunk():
                self._require(values)
                self._db.execute("replace into chunks values(:id, :number, :data)", values)
                return None
            case m.GetChunk():
                self._require(values)
                query = "select data from chunks where document = :id and number = :number"
                return next((data for (data,) in self._db.execute(query, values).fetchall()), None)
        return self._get(values)

    def look_for_expired(self) -> None:
        self._may_have_expired = True

    def sweep(self, now: float) -> bool:
        """Remove a little of what was deleted or has expired. Returns whether there may be more."""
        query = "select id from documents where expires_at <= ? limit 1"
        found = self._may_have_expired and self._db.execute(query, (now,)).fetchone()
        self._may_have_expired = bool(found)
        some = f"select rowid from chunks where document = ? limit {_SWEEP_CHUNKS}"
        if found and self._db.execute(f"delete from chunks where rowid in ({some})", found).rowcount < _SWEEP_CHUNKS:
            self._db.execute("delete from documents where id = ?", found)
        return self._may_have_expired

    def _get(self, values: dict[str, Any]) -> Any:
        return self._db.execute(f"select {_COLUMNS} from documents where id = :id and {_IN_SIGHT}", values).fetchone()

    def _require(self, values: dict[str, Any]) -> None:
        if self._get(values) is None:
            raise JobError(f"{values['id']} was deleted, or has expired", "not_found")

    def _put(self, call: m.PutDocument, values: dict[str, Any]) -> None:
        if call.version == 0:
            query = "insert or ignore into documents values(:id, :owner, :shelf, :label, 1, :expires_at, :value)"
        else:
            query = f"""update documents set shelf = :shelf, label = :label, version = version + 1,
                        expires_at = :expires_at, value = :value
                        where id = :id and version = :version and {_IN_SIGHT}"""
        self._db.execute(query, values)

    def _list(self, call: m.ListDocuments, values: dict[str, Any]) -> list[Any]:
        beyond, order = ("<", "desc") if call.descending else (">", "asc")
        where = ["shelf = :shelf", _IN_SIGHT]
        if call.tenant:
            where.append("tenant = :tenant")  # again, in a form that can use the index
        if call.label is not None:
            where.append("label = :label")
        if call.id:
            where.append(f"id {beyond} :id")
        query = f"select {_COLUMNS} from documents where {' and '.join(where)} order by id {order} limit :limit"
        return self._db.execute(query, values).fetchall()
