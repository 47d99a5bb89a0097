"""The private names of torch that the planner relies on still exist, and are used only in `torch_compat`.

The names are read from the source, so a new use is checked without being listed here.
"""

import ast
import inspect
import pkgutil
import re
import sys
import threading
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional

import elixir_planner
from elixir_planner.utils import dynamo_compat, torch_compat

_ROOT = Path(elixir_planner.__file__).parent
SOURCES = {
    ".".join(path.relative_to(_ROOT.parent).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(_ROOT.rglob("*.py"))
}
COMPAT = SOURCES[torch_compat.__name__]

# Any tensor subclass or module wrapper needs these, so they may be used anywhere.
ORDINARY = {"_version", "_base", "_backward_hooks", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
ORDINARY |= {"_current_frames"}  # Python documents it.
# Strings that look like private names, and are parts of the planner's own names or of Python's.
NOT_NAMES = {"_bytes", "_seconds", "_flops", "_bandwidth", "_rate", "_loss", "_iterator", "_reads", "_abc_"}
NOT_NAMES |= {"_elixir_model_", "_c10d_functional"}  # The second is a namespace of operators.
NOT_NAMES |= {"_packed_weight", "_torchao_config", "_weight_"}  # The last is a part of torchao's keys in a file.


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


def owners():
    """For each private attribute that the source reads from a variable, the kinds of object that it is read from."""
    tensor, module, operator = torch.ones(1, requires_grad=True), nn.Linear(1, 1), torch.ops.aten.add.Tensor
    return {
        **dict.fromkeys(("_version", "_base", "_backward_hooks"), [tensor]),
        **dict.fromkeys(("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"), [module]),
        "_backward_pre_hooks": [module],
        "_current_frames": [sys],
        **dict.fromkeys(("_schema", "_overloadname", "_dispatch_cache"), [operator]),
        "_cdata": [tensor.untyped_storage(), torch.Generator()],
        "_sequence_nr": [(tensor * 2).grad_fn],
        **dict.fromkeys(("_compiled_call_impl", "_modules"), [module]),
        "_torchdynamo_orig_backend": [torch.compile(module, backend="eager").dynamo_ctx.callback],
        "_boxed_call": [make_boxed_func(len)],
        "_forward_cls": [_Identity.apply(tensor).grad_fn],
    }


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def torch_paths(tree):
    """The full dotted name of everything that a module imports from torch, or reaches through such an import."""
    imported, paths = {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths |= {alias.name for alias in node.names}
            for alias in node.names:
                package = alias.name.partition(".")[0]
                imported[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            root, _, rest = text.partition(".")
            if root in imported:
                paths.add(f"{imported[root]}.{rest}")
    return {path for path in paths | set(imported.values()) if path.partition(".")[0] == "torch"}


def private_paths(tree):
    return {path for path in torch_paths(tree) if any(map(is_private, path.split(".")))}


def own_names():
    """The private methods and attributes that the planner's classes define, and those of named tuples."""
    names = set(dir(namedtuple("Empty", "")))
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names - owners().keys()


def private_attributes(tree):
    """Those that are read from a variable other than `self`."""
    found = {n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute) and ast.unparse(n.value) != "self"}
    in_paths = {part for path in torch_paths(tree) for part in path.split(".")}
    return set(filter(is_private, found - in_paths))


def exists(path):
    try:
        pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    return True


@pytest.mark.parametrize(
    ("source", "paths", "attributes"),
    [
        ("import torch\ntorch._gone()", {"torch._gone"}, set()),
        ("import torch.distributed as dist\ndist._gone", {"torch.distributed._gone"}, set()),
        ("from torch.utils import _gone as tree\ntree.map", {"torch.utils._gone", "torch.utils._gone.map"}, set()),
        ("from torch._gone import Public", {"torch._gone.Public"}, set()),
        ("x.storage()._gone, self._mine, x.__dict__", set(), {"_gone"}),
    ],
)
def test_each_way_to_use_a_private_name_is_found(source, paths, attributes):
    assert (private_paths(ast.parse(source)), private_attributes(ast.parse(source))) == (paths, attributes)
    assert not any(map(exists, paths))


def test_private_names_are_used_in_one_module_only():
    allowed = ORDINARY | own_names()
    found = {name: private_paths(tree) | (private_attributes(tree) - allowed) for name, tree in SOURCES.items()}
    assert [name for name, uses in found.items() if uses] == [dynamo_compat.__name__, torch_compat.__name__]
    assert not [name for name, tree in SOURCES.items() if "unittest" in ast.unparse(tree)]


def test_private_functions_and_classes_exist():
    paths = private_paths(COMPAT) | private_paths(SOURCES[dynamo_compat.__name__])
    assert "torch._C._swap_tensor_impl" in paths
    assert [path for path in paths if not exists(path)] == []


def test_private_attributes_exist():
    used = set().union(*map(private_attributes, SOURCES.values())) - own_names()
    assert used == owners().keys()
    assert [name for name, values in owners().items() if not all(hasattr(value, name) for value in values)] == []


def test_private_names_in_strings_exist():
    """These are operators that are matched by name, and attributes that are looked up or replaced by name."""
    constants = {node.value for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    names = {text for text in constants if isinstance(text, str) and is_private(text) and text.islower()}
    names -= NOT_NAMES | own_names()
    assert {"_apply", "_local_scalar_dense"} <= names

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    prefixes = {"_foreach_": dir(torch), "_optimizer_": dir(optimizer)}
    assert all(any(name.startswith(prefix) for name in known) for prefix, known in prefixes.items())

    places = (torch.ops.aten, torch.compile(nn.Module(), backend="eager").dynamo_ctx.callback)
    places += (torch.compile(nn.Module(), backend="eager"), torch.ones(1), nn.Module(), threading.Thread())
    missing = {name for name in names - prefixes.keys() if not any(hasattr(place, name) for place in places)}
    assert missing == {"_is_param", "_warned"}  # torch sets these on first use. The next test covers the first.
    assert "self._warned" in inspect.getsource(torch.optim.Optimizer)


def test_a_marked_subclass_counts_as_a_parameter():
    tensor = torch.ones(1).as_subclass(type("Subclass", (torch.Tensor,), {}))
    assert not isinstance(tensor, nn.Parameter)
    torch_compat.mark_as_parameter(tensor)
    assert isinstance(tensor, nn.Parameter)


def test_overridden_methods_exist():
    calls = [
        (name, node.args)
        for name, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "overridden"
    ]
    assert calls
    for module, (owner, method, _) in calls:
        module = {"KernelInterface": "triton.runtime.jit"}.get(ast.unparse(owner), module)  # It is imported on use.
        assert callable(pkgutil.resolve_name(f"{module}:{ast.unparse(owner)}.{method.value}"))


def test_multi_head_attention_is_opened_up():
    seen = []

    class Opening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            if func is not functional.multi_head_attention_forward:
                return func(*args, **(kwargs or {}))
            assert seen.count(func) == 1, "torch handed the call back"
            with self:
                return torch_compat.multi_head_attention(*args, **kwargs)

    layer, x = nn.MultiheadAttention(4, 2), torch.randn(3, 1, 4)
    with Opening():
        output, _ = layer(x, x, x)
    assert functional.linear in seen and torch.equal(output, layer(x, x, x)[0])


def test_importing_calls_nothing_private():
    """Outside its functions, the module only gives other names to things. The one call makes a type variable."""
    outside = [node for node in COMPAT.body if not isinstance(node, ast.FunctionDef)]
    calls = [ast.unparse(n.func) for node in outside for n in ast.walk(node) if isinstance(n, ast.Call)]
    assert calls == ["TypeVar"]
