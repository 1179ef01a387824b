"""Reads one version of vLLM's source without importing it, and lists what our engine code relies on in it."""

import ast
import re
from functools import cache, cached_property
from pathlib import Path

from tests.support import ROOT

# The classes whose objects vLLM hands us. Those that we import are found from our source.
HANDED_TO_US = """
    VllmConfig ModelConfig CacheConfig SchedulerConfig ParallelConfig CompilationConfig AttentionConfig LoadConfig
    LoRAConfig MultiModalConfig DeviceConfig StructuredOutputsConfig Platform BaseRenderer TokenizeParams
    OutputProcessor RequestState IncrementalDetokenizer SchedulerStats CompletionOutput RequestOutput Logprob
    Request KVCacheManager BlockPool KVCacheBlock KVCacheBlocks KVCacheConfig KVCacheCoordinator
    Parser PoolingParams SamplingParams
    OfflineOutputsContext OfflineScoringInputsContext OfflineEncodeInputsContext PoolingIOProcessor
    FlashAttentionImpl FlashAttentionMetadataBuilder FlashAttentionMetadata CommonAttentionMetadata AttentionGroup
"""


class Source:
    """`root` holds the folder `vllm`."""

    def __init__(self, root):
        self.root = Path(root)

    @cache  # noqa: B019
    def module(self, name):
        path = self.root.joinpath(*name.split("."))
        found = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()]
        return ast.parse(found[0].read_text()) if found else None

    def find(self, module, name):
        """The module that defines `name`, with its definition. None if importing it would fail."""
        if (tree := self.module(module)) is None:
            return None
        if submodule := self.module(f"{module}.{name}"):
            return f"{module}.{name}", submodule
        for node in _top_level(tree):
            if name in _defined_by(node):
                return module, node
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        origin = self._absolute(module, node)
                        return self.find(origin, alias.name) if origin.startswith("vllm") else (origin, node)
        # Some modules make their names at first use, and list them as strings or annotations.
        is_lazy = any("__getattr__" in _defined_by(node) for node in tree.body)
        return (module, tree) if is_lazy and re.search(rf"\b{name}\b", ast.unparse(tree)) else None

    def members(self, module, node):
        """Each member of a class and of its bases: a function, a default, or None if a method sets it."""
        members = {}
        for base in reversed(node.bases):
            base = base.value if isinstance(base, ast.Subscript) else base
            if isinstance(base, ast.Name) and (found := self.find(module, base.id)):
                members |= self.members(*found) if isinstance(found[1], ast.ClassDef) else {}
        for each in ast.walk(node):
            if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store):
                members.setdefault(each.attr, None)
        for each in _top_level(node):
            members |= dict.fromkeys(_defined_by(each), each if _is_function(each) else _default_of(each))
        return members

    def class_named(self, name):
        """vLLM moves its classes between modules, which is nothing to us where we do not import them."""
        return next((self.find(module, name) for module in self._modules_by_class.get(name, ())), None)

    @cached_property
    def _modules_by_class(self):
        modules = {}
        folders = ("config", "platforms", "renderers", "v1", "parser", "entrypoints/pooling")
        files = [*self.root.glob("vllm/*.py"), *(f for each in folders for f in self.root.glob(f"vllm/{each}/**/*.py"))]
        for file in sorted(files, key=lambda file: (len(file.parts), file)):
            for name in re.findall(r"^class (\w+)", file.read_text(), re.MULTILINE):
                modules.setdefault(name, []).append(".".join(file.relative_to(self.root).with_suffix("").parts))
        return modules

    def _absolute(self, module, node):
        if not node.level:
            return node.module
        is_package = self.root.joinpath(*module.split(".")).is_dir()
        parts = module.split(".")[: len(module.split(".")) + is_package - node.level]
        return ".".join([*parts, *filter(None, [node.module])])


class Ours:
    """The names in our own source."""

    def __init__(self):
        files = sorted((ROOT / "worker").rglob("*.py"))
        trees = [ast.parse(text) for file in files if "vllm" in file.parts and (text := file.read_text())]
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self.imports = {
            (node.module, alias.name)
            for node in nodes
            if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == "vllm"
            for alias in node.names
        }
        self.attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self.keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
        self.texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        subclasses = [node for node in nodes if isinstance(node, ast.ClassDef) and node.bases]
        self.overrides = {each.name for node in subclasses for each in node.body if _is_function(each)}
        self.names = (self.attributes | self.keywords | self.texts | self.overrides) - {None}


def reliances(source, ours):
    """For each name, argument and default of `source` that our code mentions, a value that must stay the same."""
    facts, definitions = {}, {}
    for module, name in sorted(ours.imports):
        if found := source.find(module, name):
            facts[f"{module}:{name}"] = "exists"
            definitions[name] = found
            if isinstance(found[1], ast.Module):
                used = {each for node in _top_level(found[1]) for each in _defined_by(node)} & ours.attributes
                definitions |= {each: source.find(found[0], each) for each in used}
    definitions |= {name: found for name in HANDED_TO_US.split() if (found := source.class_named(name))}
    for name, (module, node) in definitions.items():
        facts[name] = "exists"
        if _is_function(node):
            facts |= _signature(name, node, ours)
        elif isinstance(node, ast.ClassDef):
            for member, value in source.members(module, node).items():
                if member in ours.names:
                    facts[f"{name}.{member}"] = "exists"
                    if _is_function(value):
                        facts |= _signature(f"{name}.{member}", value, ours) if member != "__init__" else {}
                    elif value is not None:
                        facts[f"{name}.{member} default"] = value
    return facts


def _signature(name, function, ours):
    """The arguments that every caller must give, and those that we may give by name."""
    arguments = function.args
    positional = [each.arg for each in arguments.posonlyargs + arguments.args]
    required = positional[: len(positional) - len(arguments.defaults)]
    required += [
        each.arg for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default
    ]
    named = {*positional, *(each.arg for each in arguments.kwonlyargs)} & (ours.keywords | ours.texts)
    return {f"{name}()": len(required), **{f"{name}({each})": "exists" for each in named - {*required}}}


def _top_level(node):
    for each in node.body:
        if isinstance(each, ast.If | ast.Try):
            yield from _top_level(each)
            yield from _top_level(ast.Module(each.orelse, []))
        else:
            yield each


def _defined_by(node):
    if _is_function(node) or isinstance(node, ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _is_function(node):
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)


def _default_of(node):
    """Of a field, also where pydantic's `Field` wraps it. Only a plain value is compared."""
    value = getattr(node, "value", None)
    if isinstance(value, ast.Call):
        value = next((each.value for each in value.keywords if each.arg == "default"), None)
    return repr(value.value) if isinstance(value, ast.Constant) else None
