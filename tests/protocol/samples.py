"""One sensible message of every kind."""

from promptmill.protocol import messages as m
from promptmill.protocol.rows import OK, Output, Request, Row

JOB = "0" * 32
REQUEST = Request(3, b"ab", 16, b"body")
ROW = Row(b"ab", 16, b"body", b"metadata")
ROUTE = m.Route("ipc://outputs", "token")

SAMPLES = [
    m.Reset(),
    m.Refused("no"),
    m.Outputs(JOB, [Output(3, OK, 5, 0, 2, b"answer")], "token"),
    m.Bye(),
    m.WorkerHello(m.WorkerInfo("w", "host", 1, "model", ["0"]), {JOB: [1, 2]}, 1, 10),
    m.Loaded({"weights": "abc"}),
    m.WorkerKeys(["0" * 40]),
    m.CheckToken("digest"),
    m.Report("ready", 8, 1, 10),
    m.Heartbeat(1, 0.5, {JOB: 7}),
    m.Died("it died", False, {JOB: [1]}),
    m.Assign(JOB, ROUTE, [REQUEST]),
    m.Release(JOB, [3]),
    m.Forget(JOB),
    m.WorkerPulse(False),
    m.ClientHello([JOB]),
    m.Ping(),
    m.Open(JOB, "model", 0, ROUTE),
    m.Feed(JOB, [REQUEST], [1], 0, 9, False, True),
    m.Close(JOB),
    m.ClientPulse(4096, {JOB: 7}, ["model"]),
    m.Stopped(JOB, "stopped", "why"),
    m.Reply(1, {"rows": [1, None, b"x"]}, ("code", "message")),
    m.GetStatus(call=1),
    m.GetOverview(),
    m.OpenJob(JOB, "name", None, 0, 60.0, "submit"),
    m.FindJob("name"),
    m.GetJob(JOB, True),
    m.AddRows(JOB, "key", b"digest", [ROW], True),
    m.CloseJob(JOB),
    m.ReadRows(JOB, "finished", 0, 10, True),
    m.ListFailed(JOB, 0),
    m.RetryRows(JOB, [(1, None), (2, ROW)]),
    m.TrimJob(JOB, 5),
    m.CancelJob(JOB),
    m.DeleteJob(JOB),
    m.ExpireJob(JOB, 60.0),
    m.GetDocument("id"),
    m.PutDocument("id", 0, "shelf", "label", None, b"value"),
    m.ListDocuments("", "shelf", None, True, 10),
    m.DeleteDocument("id"),
    m.PutChunk("id", 0, b"data"),
    m.GetChunk("id", 0),
    m.Abort(JOB, [3]),
    m.SetState(m.PoolState("id", True, 2, ("weights",), m.Weights("/w", "v2"), {"a": m.Adapter(1, "/a", "id")}), 0),
    m.Applied("id", None),
    m.RpcRequest(1, "tokenize", b"arguments"),
    m.RpcReply(1, b"value", None),
    m.GetState("model"),
    m.ChangeState("model", "wake", tags=["weights"]),
    m.AskWorkers("model", "tokenize", b"arguments", 0),
]
