"""Runs vLLM's sampler with our drafter and verifier in Triton's interpreter, on a toy model, and prints what they made.

It is a script, because TRITON_INTERPRET must be set before Triton is imported.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from tests.newest import h100

h100.stand_in()

from vllm import SamplingParams  # noqa: E402
from vllm.utils import torch_utils  # noqa: E402
from vllm.v1.worker.gpu import buffer_utils  # noqa: E402
from vllm.v1.worker.gpu.input_batch import post_update  # noqa: E402
from vllm.v1.worker.gpu.sample.sampler import Sampler  # noqa: E402
from vllm.v1.worker.gpu.states import RequestState  # noqa: E402

from promptmill.worker.engines.vllm.speculation.drafter import Drafter  # noqa: E402
from promptmill.worker.engines.vllm.speculation.verification import MatchingVerifier  # noqa: E402
from tests.newest.starts import set_up  # noqa: E402

WORDS, TOKENS, PROMPT, CPU = 6, 14, [1, 2, 3, 1, 2], torch.device("cpu")
# The toy model's logits follow from the last token alone.
LOGITS = 2.5 * torch.randn(WORDS, WORDS, generator=torch.Generator().manual_seed(1))
ROWS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 1},
    {"temperature": 0.7, "min_p": 0.1, "seed": 2},
    {"temperature": 1, "presence_penalty": 1.0, "frequency_penalty": 0.2, "seed": 3},
]


def as_ints(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32)


def batch_of(slots, lengths, inputs):
    """A step in which each slot's row, which has so many tokens, reads its last token and then its drafts."""
    counts = [len(its) for its in inputs]
    starts, places = np.cumsum([0, *counts], dtype=np.int32), np.concatenate([np.arange(count) for count in counts])
    ends = as_ints(lengths) - 1 + as_ints(counts)
    return SimpleNamespace(
        num_reqs=len(slots),
        idx_mapping=as_ints(slots),
        idx_mapping_np=np.array(slots),
        expanded_idx_mapping=as_ints(np.repeat(slots, counts)),
        expanded_local_pos=as_ints(places),
        input_ids=as_ints(np.concatenate(inputs)),
        positions=torch.tensor(np.repeat(lengths, counts) - 1 + places),
        logits_indices=torch.arange(starts[-1]),
        cu_num_logits=as_ints(starts),
        cu_num_logits_np=starts,
        seq_lens=ends,
        seq_lens_cpu_upper_bound=ends,
    )


def generate(config, counts_of_drafts):
    """Returns each row's tokens, their logprobs, and the number of steps."""
    states = RequestState(len(ROWS), 128, 64, 3, WORDS, CPU)
    sampler = Sampler(config, len(ROWS), WORDS, CPU, states, num_speculative_tokens=4)
    verifier, drafter = MatchingVerifier(sampler, config.speculative_config, CPU), Drafter(config, CPU, states)
    for number, params in enumerate(ROWS):
        states.add_request(str(number), len(PROMPT), PROMPT, len(PROMPT) - 1, 100)
        slot = states.req_id_to_index[str(number)]
        sampler.add_request(slot, SamplingParams(logprobs=0, **params))
        drafter.add_request(slot, SimpleNamespace(draft_scopes=(100 + number, 1, 2), prompt_len=len(PROMPT)))
    states.apply_staged_writes()
    sampler.apply_staged_writes()

    slots = list(states.req_id_to_index.values())
    texts, logprobs, drafts, steps = [list(PROMPT) for _ in ROWS], [[] for _ in ROWS], [[] for _ in ROWS], 0
    while min(map(len, logprobs)) < TOKENS:
        inputs = [text[-1:] + its for text, its in zip(texts, drafts, strict=True)]
        batch = batch_of(slots, list(map(len, texts)), inputs)
        output = (verifier if any(drafts) else sampler)(LOGITS[batch.input_ids.long()], batch)
        post_update(
            *(batch.idx_mapping, states.num_computed_tokens.gpu, states.last_sampled_tokens),
            *(sampler.penalties_state.output_bin_counts, output.sampled_token_ids),
            *(output.num_sampled, output.num_rejected, batch.cu_num_logits),
            *(states.all_token_ids.gpu, states.total_len.gpu),
        )
        for row, (count, start) in enumerate(zip(output.num_sampled.tolist(), batch.cu_num_logits_np, strict=False)):
            texts[row] += output.sampled_token_ids[row, :count].tolist()
            logprobs[row] += output.logprobs_tensors.logprobs[start : start + count, 0].tolist()
        count = counts_of_drafts[steps % len(counts_of_drafts)]
        proposed = drafter.propose(batch, None, None, None, None, output.num_sampled, num_speculative_tokens=count)
        drafts, steps = proposed[:, :count].tolist(), steps + 1
    return [text[len(PROMPT) :][:TOKENS] for text in texts], [its[:TOKENS] for its in logprobs], steps


if __name__ == "__main__":
    config = set_up(sys.argv[1], {"speculate": "auto"}).config
    type(buffer_utils.current_platform).device_type = "cpu"
    torch_utils.PIN_MEMORY = False
    without_a_gpu = {"is_uva_available": lambda: False, "is_pin_memory_available": lambda: False}
    with mock.patch.multiple(buffer_utils, **without_a_gpu), np.errstate(all="ignore"):
        print(json.dumps([generate(config, counts) for counts in ([0], [3], [1, 0, 3])]))
