"""Private APIs of dependencies, and patches, occur only in `_compat.py`."""

import ast
import re

import pytest
from cli_helpers import ROOT

PACKAGE = ROOT / "src/pretrain_lightning"
PRIVATE_NAME = re.compile(r"_[a-zA-Z]\w*(?<!_)")  # Hydra's keys, such as `_target_`, are public.
PRIVATE_CLASS_NAME = re.compile(r"_[A-Z][a-z]\w*")
# Assignment is the documented interface of these attributes, so it does not count as a patch.
ASSIGNABLE_PREFIXES = "sys.stdout", "sys.stderr", "torch.backends."
NAMED_TUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def find_defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.keyword(arg=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def find_external_imports(tree):
    """Yield the dotted path and the bound name of each import from outside the package."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            if not path.startswith("pretrain_lightning"):
                yield path, alias.asname or alias.name.partition(".")[0]


def get_root_name(node):
    return ast.unparse(node).partition(".")[0]


def find_violations(tree, defined_names):
    allowed_names = defined_names | NAMED_TUPLE_API
    imports = list(find_external_imports(tree))
    external_names = {name for _, name in imports}
    for path, _ in imports:
        if "mock" in path or any(map(PRIVATE_NAME.fullmatch, path.split("."))):
            yield path
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(value=name), *_],
                )
                | ast.Subscript(
                    value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(value=name)
                )
                | ast.Call(
                    func=ast.Attribute(value=ast.Call(func=ast.Name(id="vars"))),
                    args=[ast.Constant(value=name), *_],
                )
            ) if PRIVATE_NAME.fullmatch(name) and name not in allowed_names:
                yield ast.unparse(node)
            case ast.Constant(value=str(name)) if PRIVATE_CLASS_NAME.fullmatch(name):
                yield name
            case (
                ast.Attribute(value=target, ctx=ast.Store() | ast.Del())
                | ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[target, *_])
            ) if get_root_name(target) in external_names:
                if not ast.unparse(node).startswith(ASSIGNABLE_PREFIXES):
                    yield ast.unparse(node)
            case ast.Attribute(
                value=ast.Call(func=ast.Name(id="vars"), args=[target]), attr="update"
            ) if get_root_name(target) != "self":
                yield ast.unparse(node)


def test_private_apis_and_patches_occur_only_in_compat():
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "_compat.py"]
    trees = {path: ast.parse(path.read_text("utf-8")) for path in paths}
    defined_names = {name for tree in trees.values() for name in find_defined_names(tree)}
    violations = [
        f"{path.relative_to(PACKAGE)}: {violation}"
        for path, tree in trees.items()
        for violation in find_violations(tree, defined_names)
    ]
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("module._parameters", id="private attribute"),
        pytest.param("getattr(module, '_buffers')", id="private attribute by name"),
        pytest.param("vars(module).get('_dtype')", id="private instance dictionary key"),
        pytest.param("type(module).__name__ == '_WeightNorm'", id="private class by name"),
        pytest.param("from sklearn.model_selection import _search", id="private import"),
        pytest.param("import torch._dynamo", id="private module"),
        pytest.param("import argparse; argparse.ArgumentParser.error = print", id="class patch"),
        pytest.param("import torch; setattr(torch, 'load', print)", id="module patch"),
        pytest.param("vars(module).update(log=print)", id="instance patch"),
    ],
)
def test_find_violations_detects_private_access_or_patch(source):
    assert list(find_violations(ast.parse(source), set()))
