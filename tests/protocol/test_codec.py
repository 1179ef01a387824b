import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.codec import VERSION, ProtocolError, decode, encode
from tests.protocol.samples import JOB, SAMPLES
from tests.protocol.strategies import instances, seeded, values


def decode_or_refuse(frame):
    with contextlib.suppress(ProtocolError):
        assert type(decode(frame).message) in m.ALL


def test_the_samples_cover_every_kind():
    assert {type(sample) for sample in SAMPLES} == set(m.ALL)


@pytest.mark.parametrize("kind", m.ALL)
@seeded(15)
@given(data=st.data())
def test_every_kind_of_message_survives_the_round_trip(kind, data):
    message, session, number = data.draw(st.tuples(instances(kind), instances(m.Count), instances(m.Count)))
    assert decode(encode(message, session, number)) == (session, number, message)


@seeded(300)
@given(st.binary() | values.map(msgpack.packb))
def test_any_bytes_give_a_message_or_a_protocol_error(frame):
    decode_or_refuse(frame)


@seeded(500)
@given(st.sampled_from(SAMPLES), st.integers(0, 200), st.integers(0, 4), st.binary(max_size=4))
def test_a_mutated_frame_gives_a_message_or_a_protocol_error(sample, position, removed, inserted):
    frame = encode(sample)
    position %= len(frame)
    decode_or_refuse(frame[:position] + inserted + frame[position + removed :])


@seeded(500)
@given(st.sampled_from([sample for sample in SAMPLES if vars(sample)]), values, st.data())
def test_a_field_of_any_type_gives_a_message_or_a_protocol_error(sample, value, data):
    *head, fields = msgpack.unpackb(encode(sample))
    fields[data.draw(st.sampled_from(list(fields)))] = value
    decode_or_refuse(msgpack.packb([*head, fields]))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_a_frame_that_is_cut_short_is_refused(sample):
    frame = encode(sample)
    for length in range(len(frame)):
        with pytest.raises(ProtocolError):
            decode(frame[:length])


@pytest.mark.parametrize("frame", [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff"], ids=len)
def test_endless_nesting_and_false_lengths_are_refused(frame):
    with pytest.raises(ProtocolError, match="not msgpack"):
        decode(frame)


def test_a_bad_field_is_named():
    with pytest.raises(ProtocolError, match=r"bad Release message: tickets\.1"):
        decode(encode(m.Release(JOB, [1, -1])))


@pytest.mark.parametrize(
    "message", [m.Outputs(JOB, [0] * 1000), m.Died("", False, {str(n): [-1] * 1000 for n in range(100)})]
)
def test_decoding_stops_at_the_first_bad_item(message):
    with pytest.raises(ProtocolError) as refusal:
        decode(encode(message))
    assert refusal.value.__context__.error_count() <= 2


@pytest.mark.parametrize("version", [1, VERSION + 1], ids=["releases 0.1 and 0.2.0", "a later release"])
def test_another_version_is_refused_with_what_to_do(version):
    with pytest.raises(ProtocolError, match="install the same release"):
        decode(msgpack.packb([version, "anything"]))


def test_a_message_over_the_limit_is_not_sent(monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 100)
    with pytest.raises(ProtocolError, match="over the limit"):
        encode(m.Refused("x" * 100))
