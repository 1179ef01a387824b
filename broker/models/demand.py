"""Models that are loaded only while they are needed. Whoever starts their workers asks here what waits for each."""

from promptmill.protocol import messages as m

from .pool_state import Controls
from .registry import ModelRegistry
from .worker_rpc import WorkerRpc


def demand(call: m.GetDemand, registry: ModelRegistry, controls: Controls, rpc: WorkerRpc) -> dict[str, dict[str, int]]:
    """For each of the call's models, how many requests, questions and controls it has, and how many it has begun."""
    registry.on_demand, registry.taking_turns = set(call.models), set(call.taking_turns)
    registry.asleep = {model for model in call.models if controls.state_of(model).sleep_level}
    counts = {}
    for model in call.models:
        state, scheduler = controls.state_of(model), registry.schedulers[model]
        if model in registry.asleep and not scheduler.workers:  # No engine starts during a sleep.
            counts[model] = 0
            continue
        counts[model] = rpc.count(model) + controls.count(model)
        if not state.paused and state.sleep_level is None:
            # The caller who is behind with reading a job's outputs may be waiting for the other model.
            counts[model] += sum(job.unfinished for job in scheduler.jobs.values() if not job.paused)
    return {
        "waiting": {model: min(count, 2**62) for model, count in counts.items()},
        "begun": {model: registry.schedulers[model].leases.total for model in call.models},
    }
