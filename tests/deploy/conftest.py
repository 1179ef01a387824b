import pytest

from tests.deploy.sandbox import only_loopback
from tests.support import MODEL


@pytest.fixture(scope="module")
def model_folder():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])


@pytest.fixture(scope="module")
def sandbox(request):
    """A folder for a cluster manager, while this thread and all that it starts can reach only loopback."""
    if any("model_folder" in item.fixturenames for item in request.session.items if item.module is request.module):
        request.getfixturevalue("model_folder")  # while the Hub is in reach
    with only_loopback() as folder:
        yield folder
