import pytest

from tests.support import ROOT


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (7, 1)])
def test_shared_and_own_blocks_together_give_plain_attention(shell, heads, kv_heads):
    shell.env["TRITON_INTERPRET"] = "1"
    saved, error = shell.python(
        ROOT / "tests/worker/engines/shared_attention/interpreted.py", heads, kv_heads
    ).stdout.split()
    assert int(saved) > 2000
    assert float(error) < 1e-5
