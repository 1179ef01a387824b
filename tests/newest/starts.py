"""The configuration that an engine would start with, as its core comes to see it."""

import pickle
from dataclasses import replace

from promptmill.worker.supervision.settings import Settings

USUAL = {"load_format": "dummy", "max_model_len": 8192}


def set_up(model, options={}, **spec):  # noqa: B006
    from promptmill.worker.engines.vllm.options import Options
    from promptmill.worker.engines.vllm.startup import configuration

    spec = replace(Settings.of(model, USUAL | options).engine_spec(), **spec)
    given = Options(spec)
    return configuration.set_up(spec, given, configuration.vllms_own(given))


def in_the_core(config):
    """The core has a copy, and works it out again after its handshake."""
    config = pickle.loads(pickle.dumps(config))
    config.__post_init__()
    return config
