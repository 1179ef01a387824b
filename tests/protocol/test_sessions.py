import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptmill.broker.peers.sessions import Peers
from promptmill.errors import PoolError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.codec import decode, encode
from promptmill.protocol.session import DiallingSession
from tests.protocol.strategies import seeded

PEER = b"peer"
# Which frames arrive, and in what order: any may be lost, repeated or late.
arrivals = st.lists(st.integers(0, 5), max_size=12)


class Ends:
    def __init__(self):
        self.peers, self.sent = Peers(), []
        self.dialler = DiallingSession(self._transmit, lambda: self.dialler.send(m.ClientHello([])))
        self.dialler.dial(0)

    def _transmit(self, frame):
        self.sent.append(frame)
        return True

    def to_broker(self, frame):
        return self.peers.receive(PEER, frame, 0)

    def from_broker(self):
        frames, self.peers.outbox = self.peers.outbox, []
        return [frame for _, frame in frames]


@seeded(200)
@given(arrivals)
def test_the_broker_takes_messages_once_and_in_order_and_resets_at_a_gap(order):
    ends = Ends()
    for call in range(5):
        ends.dialler.send(m.GetStatus(call=call))
    expected = 0
    for number in order:
        frame = ends.sent[number]
        assert ends.to_broker(frame) == (decode(frame).message if number == expected else None)
        assert [decode(reply).message for reply in ends.from_broker()] == [m.Reset()] * (number > expected)
        expected += number == expected


@seeded(200)
@given(arrivals)
def test_a_dialler_takes_messages_once_and_in_order_and_dials_once_at_a_gap(order):
    ends = Ends()
    ends.to_broker(ends.sent[0])
    for call in range(6):
        ends.peers.send(PEER, m.Reply(call))
    frames, expected, gap = ends.from_broker(), 0, False
    for number in order:
        gap |= number > expected
        is_next = number == expected and not gap
        assert ends.dialler.receive(frames[number], 0) == (m.Reply(number) if is_next else None)
        expected += is_next
    assert len(ends.sent) == 1 + gap


def test_a_restarted_broker_makes_the_dialler_say_hello_again_once():
    ends = Ends()
    for _ in range(3):
        ends.dialler.send(m.Ping())
        ends.to_broker(ends.sent[-1])
    for reset in ends.from_broker():
        ends.dialler.receive(reset, 0)
    assert [ends.to_broker(frame) for frame in ends.sent[4:]] == [m.ClientHello([])]


def test_an_older_session_cannot_displace_a_newer_one():
    ends = Ends()
    ends.dialler.dial(0)
    ends.dialler.send(m.Ping())
    old_hello, hello, ping = ends.sent
    assert [ends.to_broker(frame) for frame in (hello, old_hello, ping)] == [m.ClientHello([]), None, m.Ping()]


def test_only_the_next_message_breaks_a_silence():
    ends, late = Ends(), limits.SILENCE_S + 1
    ends.dialler.receive(encode(m.Reply(0), 1, 0), 0)
    ends.dialler.receive(encode(m.Reply(0), 1, 0), late)
    assert ends.dialler.is_silent(late)
    ends.dialler.receive(encode(m.Reply(1), 1, 1), late)
    assert not ends.dialler.is_silent(late)


def test_a_frame_that_cannot_be_sent_ends_the_session():
    dialler = DiallingSession(lambda frame: False, lambda: dialler.send(m.ClientHello([])))
    dialler.dial(0)
    assert not dialler.is_open


def test_a_refusal_raises_with_its_reason():
    with pytest.raises(PoolError, match="refused us: go away"):
        Ends().dialler.receive(encode(m.Refused("go away")), 0)
