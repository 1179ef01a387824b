"""What the users do, and what they demand to see.

A script is a generator. It yields a call and is given the reply, or yields None to let a moment pass.
"""

import uuid
from itertools import count

from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import error_body, pack, unpack
from promptmill.protocol.rows import FAILED, Row

_FAILS_WITH = {"poison": "engine_crash", "unreadable": "invalid_request", "unencodable": "usage"}
_SEED = 100


def make_batches(world, name):
    """Lists of prompts. The last word of each says how it must end."""
    random, numbers = world.random, count()
    sizes = [random.choice([0, 1, 2, 5, 12, 25]) for _ in range(random.randint(1, 3))]
    return [[f"{name} {next(numbers)} {_draw_kind(world)}" for _ in range(size)] for size in sizes]


def _draw_kind(world):
    if world.poison_left and world.random.random() < 0.05:
        world.poison_left -= 1
        return "poison"
    return world.random.choices(["good", "unreadable", "unencodable"], [20, 1, 1])[0]


def to_row(world, prompt):
    key = b"".join(world.random.choices([b"aa", b"bb", b"cc"], k=world.random.randrange(4)))
    if prompt.endswith("unencodable"):
        return Row(b"", 0, error_body("usage", prompt), prompt.encode(), FAILED)
    params = pack({"n": samples_of(prompt), "seed": _SEED})
    body = b"\xc1" if prompt.endswith("unreadable") else pack({"prompt": prompt, "params": params})
    return Row(key, 0, body, prompt.encode())


def samples_of(prompt):
    return [12, 1, 5][int(prompt.split()[1]) % 3]


def check_answer(prompt, body):
    answer, expected = unpack(body), _FAILS_WITH.get(prompt.split()[-1], prompt)
    got = answer["error"][0] if "error" in answer else answer["outputs"][0]["text"]
    assert got == expected, f"{prompt!r} was answered with {answer}"
    if "error" not in answer:
        seeds = [sample["stop_reason"] for sample in answer["outputs"]]
        assert seeds == list(range(_SEED, _SEED + samples_of(prompt))), f"{prompt!r} has the samples {seeds}"


def pause(world, longest_s):
    until = world.now + longest_s * world.random.random()
    while world.now < until:
        yield


def live_job(world, client, name):
    """A call that dies with its client is made again."""
    batches = make_batches(world, name)
    yield from pause(world, world.trouble_s / 2)
    while not (yield from _live_call(world, client, batches)):
        pass


def _live_call(world, client, batches):
    random, tracker = world.random, client.tracker
    record = LiveJobState(random.choice([None, "model"]), random.randrange(2))
    prompts, unsent, seen = [], list(batches), set()
    reads, gives_up = random.choice([1, 1, 0.2]), random.choice([0, 0, 0, 0.05])
    tracker.open(record)
    while not record.is_over and random.random() >= gives_up:
        if unsent and random.random() < 0.4:
            prompts += unsent[0]
            record.add([to_row(world, prompt) for prompt in unsent.pop(0)], ahead=random.random() < 0.3)
            record.closed = not unsent
            tracker.touch(record)
        if record.unread and random.random() < reads:
            for output in record.read():
                assert output.ticket not in seen, f"{prompts[output.ticket]!r} was answered twice"
                seen.add(output.ticket)
                check_answer(prompts[output.ticket], output.body)
            tracker.touch(record)
        yield
        if client.tracker is not tracker:
            return False
        assert record.error is None, record.error
    assert not record.is_over or len(seen) == len(prompts), "a live job ended with outputs missing"
    tracker.close(record)
    return True


class StoredJob:
    """One producer, and two readers on any client, who must all see the same outputs."""

    def __init__(self, world, name):
        self._world, self._random, self._name = world, world.random, name
        self._id = None
        self._prompts = []
        self._seen = {}  # the cursor and the body of each output that anyone has been shown
        self._readers = 0

    def life(self):
        world, random = self._world, self._random
        batches = make_batches(world, self._name)
        yield from pause(world, world.trouble_s / 2)
        self._id = (yield from self._open())["id"]
        for number, batch in enumerate(batches):
            yield from self._add(f"key {number}", batch)
            yield from pause(world, 1)
            if random.random() < 0.2:
                yield from self._cancel_and_resume()
        yield from ask(m.CloseJob(self._id))
        if random.random() < 0.85:
            yield from self._see_through()
        assert (yield from self._open())["id"] == self._id, "the name led to another job"
        yield from ask(m.DeleteJob(self._id))
        assert (yield m.GetJob(self._id)).error[0] == "not_found"

    def _open(self):
        return ask(m.OpenJob(uuid.uuid4().hex, self._name, None, self._random.randrange(2), None, "submit"))

    def _add(self, key, batch):
        rows = [to_row(self._world, prompt) for prompt in batch]
        for _ in range(self._random.choice([1, 1, 2])):
            added = yield from ask(m.AddRows(self._id, key, b"digest", rows, self._random.random() < 0.5))
            assert added[:2] == [len(self._prompts), len(batch)], f"{key} was given {added}"
        self._prompts += batch

    def _cancel_and_resume(self):
        assert (yield from ask(m.CancelJob(self._id)))["state"] == "cancelled"
        yield from self._read("input", wait=False)
        assert (yield from ask(m.GetJob(self._id)))["state"] == "cancelled", "a cancel was forgotten"
        yield from ask(m.RetryRows(self._id, []))

    def _see_through(self):
        for order in ("input", "finished"):
            self._readers += 1
            self._random.choice(self._world.clients).run(self._follow(order))
        yield from self._wait()
        while self._readers:
            yield
        failed = [index for index, prompt in enumerate(self._prompts) if not prompt.endswith("good")]
        assert (yield from ask(m.ListFailed(self._id, 0))) == failed
        if failed and self._random.random() < 0.7:
            yield from self._mend(failed)
        cursors = sorted(cursor for cursor, _ in self._seen.values())
        trimmed = self._random.choice([0, *cursors])
        while (yield from ask(m.TrimJob(self._id, trimmed))):
            pass
        kept = [index for index, (cursor, _) in sorted(self._seen.items()) if cursor > trimmed]
        assert (yield from self._read("input", wait=False, limit=100)) == kept

    def _mend(self, failed):
        """No output of a row's first try may be taken for the answer to its second."""
        poisoned = [index for index in failed if self._prompts[index].endswith("poison")]
        for index in poisoned:
            self._world.cured.add(self._prompts[index])
            self._prompts[index] += " made good"
            del self._seen[index]
        yield from ask(m.RetryRows(self._id, poisoned))
        yield from self._wait()
        yield from self._read("finished", wait=True, limit=100)

    def _wait(self):
        status = yield from ask(m.GetJob(self._id, wait=True))
        answered = [prompt for prompt in self._prompts if prompt.endswith("good")]
        good, tokens = len(answered), sum(map(samples_of, answered))
        counts = status["state"], status["completed"], status["failed"], status["output_tokens"]
        assert counts == ("finished", good, len(self._prompts) - good, tokens), f"{self._name} ended as {counts}"

    def _follow(self, order):
        indices = yield from self._read(order, wait=True)
        assert (indices if order == "input" else sorted(indices)) == list(range(len(self._prompts))), indices
        self._readers -= 1

    def _read(self, order, wait, limit=None):
        indices, start = [], 0
        while start is not None:
            page_size = limit or self._random.choice([3, 100, 100])
            rows, start = yield from ask(m.ReadRows(self._id, order, start, page_size, wait))
            for index, cursor, body, metadata in rows:
                prompt = self._prompts[index]
                check_answer(prompt, body)
                assert metadata == prompt.removesuffix(" made good").encode()
                assert self._seen.setdefault(index, (cursor, body)) == (cursor, body), f"{prompt!r} has two outputs"
                indices.append(index)
        return indices


def ask(call):
    reply = yield call
    assert reply.error is None, f"{type(call).__name__} failed: {reply.error}"
    return reply.value
