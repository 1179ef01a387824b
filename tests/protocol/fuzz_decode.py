"""Fuzz the decoder with atheris, which has to be installed first.

python -m tests.protocol.fuzz_decode -max_total_time=600
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["promptmill.protocol"]):
    from promptmill.protocol.codec import ProtocolError, decode, encode
    from tests.protocol.samples import SAMPLES


@atheris.instrument_func
def decode_or_refuse(frame):
    try:
        session, number, message = decode(frame)
    except ProtocolError as error:
        assert len(error.message) <= 4096, "the reason would not fit a Refused"
        return
    # The broker passes messages on, so what it takes it must be able to send.
    decode(encode(message, session, number))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for sample in SAMPLES:
            Path(corpus, type(sample).__name__).write_bytes(encode(sample))
        # The parsers are compiled, so all samples look alike to the fuzzer, and it would keep only one.
        atheris.Setup([*sys.argv, "-keep_seed=1", "-reduce_inputs=0", "-len_control=0", corpus], decode_or_refuse)
        atheris.Fuzz()
