from types import SimpleNamespace

import pytest

from promptmill.worker.engines.vllm.startup import cuda_graphs


def compilation(sizes=None, largest=None):
    return SimpleNamespace(cudagraph_capture_sizes=sizes, max_cudagraph_capture_size=largest)


@pytest.mark.parametrize(
    ("vllms_largest", "sequences", "added"),
    [
        (512, 1024, [576, 640, 704, 768, 832, 896, 960, 1024]),
        (512, 4096, [576, 640, 704, 768, 832, 896, 960, 1024]),
        (512, 640, [576, 640]),
        (512, 256, []),
        (1024, 1024, []),
    ],
)
def test_graphs_reach_a_full_batch(vllms_largest, sequences, added):
    assert cuda_graphs.for_full_batches([1, 2, vllms_largest], sequences) == [1, 2, vllms_largest, *added]


@pytest.mark.parametrize(
    ("own", "nested", "given"),
    [({}, {}, False), ({"sizes": [8]}, {}, True), ({"largest": 8}, {}, True), ({}, {"sizes": [8]}, True)],
)
def test_sizes_count_as_given_in_either_place(own, nested, given):
    arguments = SimpleNamespace(**vars(compilation(**own)), compilation_config=compilation(**nested))
    assert cuda_graphs.are_given(arguments) == given
