"""The ranks of a node other than an engine's first, run as `vllm serve --headless` runs them.

vLLM's own function for that would make a configuration with its server's limits, and all ranks must have the same.
"""

from typing import Any, NoReturn

from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.engine.utils import CoreEngineProcManager
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from ... import EngineDeadError
from ..failure_causes import Log
from ..versions import switch_for_statistics


def follow(config: Any, log: Log) -> NoReturn:
    """Works until one of this node's processes dies."""
    parallel = config.parallel_config
    if parallel.node_rank_within_dp > 0:
        executor = MultiprocExecutor(config, monitor_workers=False)
        log.skip_to_end()
        executor.start_worker_monitor(inline=True)
    else:
        # With data parallelism, this node has cores of its own, which the first node's frontend feeds.
        cores = CoreEngineProcManager(
            local_engine_count=parallel.data_parallel_size_local,
            start_index=parallel.data_parallel_rank,
            local_start_index=0,
            vllm_config=config,
            local_client=False,
            handshake_address=get_tcp_uri(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port),
            executor_class=Executor.get_class(config),
            **{switch_for_statistics(CoreEngineProcManager): True},
        )
        cores.monitor_engine_liveness()
    raise EngineDeadError(log.last_exception() or "a rank's process died")
