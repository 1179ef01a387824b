"""When side workers get work.

With short answers, one engine is bound by one CPU core, and more engines on its GPU finish sooner. With
long answers they only split the batch, and each pays a step's fixed cost. So a job must show that it is
of the first kind, by its `max_tokens` or by the answers that it has had so far.
"""

from promptmill.protocol.rows import Request, body_size

from .state import Job

SHORT_ANSWER_TOKENS = 256
SHORT_PROMPT_BYTES = 4096
ENOUGH_ANSWERS = 128
BACKLOG_A_GPU = 128


def note_sizes(job: Job, requests: list[Request]) -> None:
    job.short_prompts = sum(map(body_size, requests)) <= SHORT_PROMPT_BYTES * len(requests)
    job.capped_answers = all(0 < request.max_tokens <= SHORT_ANSWER_TOKENS for request in requests)


def suit(job: Job) -> bool:
    # The first answers to finish are the shortest, so the unfinished ones' tokens count as well.
    tokens = job.output_tokens + job.unfinished_tokens
    seen_short = job.finished >= ENOUGH_ANSWERS and tokens <= SHORT_ANSWER_TOKENS * job.finished
    return job.short_prompts and (job.capped_answers or seen_short)


def can_help(job: Job, outstanding: int, main_workers: int) -> bool:
    return suit(job) and outstanding >= BACKLOG_A_GPU * main_workers
