from tests.support import ROOT


def test_the_kernels_draft_as_a_plain_implementation_does_and_keep_tenants_apart(shell):
    shell.env |= {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}
    assert shell.python(ROOT / "tests/worker/engines/speculation/interpreted.py").stdout == "all equal\n"
