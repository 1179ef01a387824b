import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("heads", "kv_heads", "window", "soft_cap"),
    [
        (8, 2, 0, 0),
        (4, 2, 270, 3),
        pytest.param(7, 1, 0, 3, marks=pytest.mark.slow),
        pytest.param(4, 2, 400, 0, marks=pytest.mark.slow),
    ],
)
def test_shared_and_own_blocks_together_give_plain_attention(shell, heads, kv_heads, window, soft_cap):
    shell.env["TRITON_INTERPRET"] = "1"
    script = ROOT / "tests/worker/engines/shared_attention/interpreted.py"
    saved, error = shell.python(script, heads, kv_heads, window, soft_cap).stdout.split()
    assert int(saved) > (500 if window else 2000)
    assert float(error) < 1e-5
