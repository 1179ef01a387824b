"""The pool's models, each with its own scheduler."""

from collections import defaultdict
from collections.abc import Iterable

from promptmill.errors import JobError
from promptmill.fingerprint import OLD_WEIGHTS
from promptmill.protocol.messages import Heartbeat, Tally

from ..scheduling.scheduler import Scheduler
from ..scheduling.state import Job
from ..storage.store import Store, StoredJob


class Totals(Tally):
    def add(self, heartbeat: Heartbeat, before: Heartbeat) -> None:
        tally = heartbeat.tally
        self.completed += tally.completed
        self.failed += tally.failed
        self.prompt_tokens += tally.prompt_tokens
        self.cached_tokens += tally.cached_tokens
        # Tokens count as they are made, so that long answers do not show as bursts.
        growth = sum(heartbeat.unfinished_tokens.values()) - sum(before.unfinished_tokens.values())
        self.output_tokens += max(0, tally.output_tokens + growth)

    def describe(self) -> dict[str, int]:
        """Within what a message can carry, whatever a worker has claimed."""
        return {name: min(count, 2**62) for name, count in vars(self).items()}


class ModelRegistry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.models = store.models()
        self.weights = store.weights()  # for each model, the digest of those that its workers last started with
        self.schedulers: defaultdict[str, Scheduler] = defaultdict(Scheduler)
        self.had_jobs: set[str] = set()
        # The workers of these are started when something waits for them, and those of some make way for each other.
        self.on_demand: set[str] = set()
        self.taking_turns: set[str] = set()
        self.asleep: set[str] = set()  # of those, since they may have no worker to show it
        self.totals = Totals()
        self.broker_load = 0.0  # the share of its time that the loop is busy

    def of(self, job: Job) -> Scheduler:
        return self.schedulers[job.model]

    def add_job(self, job: Job) -> None:
        self.of(job).add_job(job)
        self.had_jobs.add(job.model)

    def choose_model(self, requested: str | None, *, must_be_known: bool) -> str:
        """An empty name stands for the first model that joins."""
        if not requested and len(self.models) < 2:
            return self.models[0] if self.models else ""
        if not requested:
            raise JobError(f"this pool has several models, so name one of: {self._listed()}", "unknown_model")
        loading = requested in self.schedulers and self.schedulers[requested].workers
        if must_be_known and self.models and requested not in self.models and not loading:
            raise JobError(f"this pool has no model {requested[:200]!r}; it has: {self._listed()}", "unknown_model")
        return requested

    def lacks_a_worker(self, job: Job) -> bool:
        """A pipeline's job stays open while it is another model's turn, and waits for nothing if it has no rows."""
        is_resting = job.model in self.taking_turns and not job.unfinished
        return not (self.of(job).ready[False] or is_resting)

    def is_yet_to_load(self, model: str) -> bool:
        """Whether a call that needs one of the model's workers should wait for one.

        One that is `updating` has come back with the model's own weights, and is yet to load the pool's.
        """
        if model not in self.on_demand:
            return False
        workers = self.schedulers[model].workers.values()
        return not any(each.has_engine and each.state not in ("updating", "draining") for each in workers)

    def add_model(self, model: str) -> None:
        if model in self.models:
            return
        self.models.append(model)
        self._store.add_model(model)
        for job in self.schedulers.pop("", Scheduler()).jobs.values():
            job.model = model
            self.add_job(job)

    def set_weights(self, model: str, digest: str) -> None:
        self.weights[model] = digest
        self._store.save_weights(model, digest)

    def rename_weights(self, model: str, reported: dict[str, str], jobs: Iterable[StoredJob]) -> None:
        """What release 0.2 stored knows the weights by another digest, which a worker reports beside its own."""
        old, new = reported.get(OLD_WEIGHTS), reported.get("weights")
        if old is None or new is None or old == new:
            return
        if self.weights.get(model) == old:
            self.set_weights(model, new)
        for job in jobs:
            if (job.model, job.weights) == (model, old):
                job.weights = new
                self._store.save(job)

    def _listed(self) -> str:
        return ", ".join(self.models)[:2000]
