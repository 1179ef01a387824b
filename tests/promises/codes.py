"""The error codes that the source can give."""

import ast
import re

from promptmill import PromptmillError
from promptmill.gateway.batches.records import ENDED
from promptmill.gateway.errors import STATUSES
from tests.support import ROOT

# For each function that takes a code, that argument's position.
_POSITIONS = {"error_body": 0, "failed_row": 0, "error_output": 1, "_stop": 1, "Stopped": 1}


def source_files():
    return [path for folder in ("src", "broker", "client", "worker") for path in (ROOT / folder).rglob("*.py")]


def codes_in_the_source():
    trees = [ast.parse(path.read_text()) for path in source_files()]
    places = [place for tree in trees for node in ast.walk(tree) for place in _places(node)]
    branches = [branch for p in places for branch in ([p.body, p.orelse] if isinstance(p, ast.IfExp) else [p])]
    texts = {branch.value for branch in branches if isinstance(branch, ast.Constant) and isinstance(branch.value, str)}
    texts |= {*STATUSES, *(f"batch_{ending}" for ending in ENDED if ending != "completed")}
    return {text for text in texts if re.fullmatch("[a-z_]+", text)} - {PromptmillError.code}  # which is never raised


def _places(node):
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments, keywords=keywords):
            position = 1 if name.endswith("Error") else _POSITIONS.get(name, len(arguments))
            pairs = [each.value for each in keywords if each.arg == "error" and isinstance(each.value, ast.Tuple)]
            return [*arguments[position : position + 1], *(pair.elts[0] for pair in pairs)]
        case ast.Assign(targets=[ast.Name(id="code" | "REFUSED")], value=value):
            return [value]
        case ast.Dict(keys=[ast.Constant(value="code"), *_], values=[value, ast.Constant(value=str(message))]) if (
            " " in message
        ):
            return [value]
    return []
