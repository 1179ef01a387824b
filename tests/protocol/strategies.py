"""Messages drawn from their own type annotations, with a taste for the values at the limits."""

import dataclasses
import types
import typing
from typing import Annotated, Any, Literal

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from promptmill.protocol import messages as m
from promptmill.protocol.keys import Z85


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
any_job_id = st.binary(min_size=16, max_size=16).map(bytes.hex)


def instances(kind, job_ids=any_job_id):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind == m.JobId:
        return job_ids
    if kind == Z85:
        return st.binary(min_size=20, max_size=20).map(bytes.hex)
    if kind is Any:
        return values
    if origin is Literal:
        return st.sampled_from(arguments)
    if origin is Annotated and arguments[0] in (int, float, str, bytes):
        return _bounded(arguments[0], [bound for field in arguments[1:] for bound in field.metadata])
    if origin is Annotated:
        return instances(arguments[0], job_ids)
    if Ellipsis in arguments:
        return st.lists(instances(arguments[0]), max_size=2).map(tuple)
    inner = [instances(argument, job_ids) for argument in arguments]
    if origin in (types.UnionType, typing.Union):
        return st.one_of(inner)
    if origin is list:
        return st.lists(*inner, max_size=3)
    if origin is dict:
        return st.dictionaries(*inner, max_size=2)
    if origin is tuple:
        return st.tuples(*inner)
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        hints = typing.get_type_hints(kind, include_extras=True)
        return st.builds(kind, **{name: instances(hint, job_ids) for name, hint in hints.items()})
    return st.floats(allow_nan=False) if kind is float else st.from_type(kind)


def _bounded(kind, bounds):
    names = ("ge", "gt", "le", "lt", "min_length")
    given = {name: getattr(bound, name) for bound in bounds for name in names if hasattr(bound, name)}
    if kind is int:
        low = given["ge"] if "ge" in given else given["gt"] + 1
        high = given["le"] if "le" in given else given["lt"] - 1
        return st.sampled_from([low, 1, 2, high]) | st.integers(low, high)
    if kind is float:
        if "le" in given:
            return st.floats(given["ge"], given["le"])
        return st.floats(given.get("gt", given.get("ge")), given["lt"], exclude_min="gt" in given, exclude_max=True)
    if kind is str:
        return st.just("model") | st.text(min_size=given.get("min_length", 0), max_size=8)
    return st.binary(max_size=8)
