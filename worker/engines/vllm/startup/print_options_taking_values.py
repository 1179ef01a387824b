"""Prints, as one line of JSON, the options of `vllm serve` that must be followed by a value."""

import json

from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

_ACTIONS = make_arg_parser(FlexibleArgumentParser())._actions  # noqa: SLF001, as vLLM's parser has no public list
print(json.dumps([name for action in _ACTIONS if action.nargs not in (0, "?") for name in action.option_strings]))
