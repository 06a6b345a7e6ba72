"""The package's layering, checked on its source. Imports inside functions and under TYPE_CHECKING count too."""

import ast
from collections import defaultdict
from functools import cache, reduce
from pathlib import Path

import pytest
import torch

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "dvla"

# A component is a top-level module or package of dvla. It imports only its own layer and the earlier ones.
LAYERS = [
    ("errors", "utils", "cli"),
    ("instruction", "embodiment", "policy_protocol"),
    ("ops",),
    ("model",),
    ("preprocessing",),
    ("checkpoints",),
    ("inference",),
    ("policy", "__init__"),
    ("serving",),
    ("grounding",),
    ("data",),
    ("results",),
    ("training",),
    ("sim",),
    ("robot",),
    ("ui",),
]
NETWORK_COMPONENTS = {"policy", "model", "checkpoints"}
FORBIDDEN_COMPONENTS = {
    "training": {"sim"},
    "sim": NETWORK_COMPONENTS,
    "robot": NETWORK_COMPONENTS | {"ui"},
    "ui": NETWORK_COMPONENTS,
}
FORBIDDEN_TRANSITIVE_PACKAGES = {
    "instruction": {"torch"},
    "embodiment": {"torch"},
    "policy_protocol": {"torch"},
    "results": {"torch", "mujoco", "robosuite", "libero"},
}
FORBIDDEN_PACKAGES = {"transformers", "lerobot", "train", "eval_sim", "run_robot"}  # peers, and the scripts
LAZY_EXPORTS = {"dvla.Policy": "dvla.policy"}


@cache
def parse_modules():
    """Returns each module's syntax tree by its dotted name, in which a package ends with ".__init__"."""
    trees = {}
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        trees[name] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


def get_component(module):
    return module.split(".")[1]


def list_modules(component):
    return [module for module in parse_modules() if get_component(module) == component]


def resolve_modules(name):
    """Returns the modules that importing the dotted `name` runs, other than dvla/__init__.py.

    For a name outside dvla, that is its top-level package.
    """
    parts = LAZY_EXPORTS.get(name, name).split(".")
    if parts[0] != "dvla":
        return {parts[0]}
    prefixes = {".".join(parts[:length]) for length in range(2, len(parts) + 1)}
    candidates = prefixes | {f"{prefix}.__init__" for prefix in prefixes}
    return candidates & parse_modules().keys()


@cache
def find_imports(module):
    imports = set()
    for node in ast.walk(parse_modules()[module]):
        if isinstance(node, ast.Import):
            for alias in node.names:
                imports |= resolve_modules(alias.name)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                imports |= resolve_modules(f"{node.module}.{alias.name}")
    return imports


def find_imported_components(module):
    return {get_component(name) for name in find_imports(module) if name in parse_modules()}


def find_private_torch_names(tree):
    """Returns the dotted names in `tree` that start at torch and have a private part."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    private_names = set()
    for name in names:
        parts = name.split(".")
        is_torch_name = parts[0] == "torch" and all(part.isidentifier() for part in parts)
        if is_torch_name and any(part.startswith("_") and not part.endswith("__") for part in parts):
            private_names.add(name)
    return private_names


def test_each_module_imports_only_its_own_layer_and_earlier_ones():
    layer_indices = {}
    for index, layer in enumerate(LAYERS):
        layer_indices |= dict.fromkeys(layer, index)
    violations = []
    for module in parse_modules():
        for component in find_imported_components(module):
            if layer_indices[component] > layer_indices[get_component(module)]:
                violations.append(f"{module} imports {component}")
    assert violations == []


@pytest.mark.parametrize("component", FORBIDDEN_COMPONENTS)
def test_component_never_imports_forbidden_components(component):
    violations = []
    for module in list_modules(component):
        for forbidden in find_imported_components(module) & FORBIDDEN_COMPONENTS[component]:
            violations.append(f"{module} imports {forbidden}")
    assert violations == []


@pytest.mark.parametrize("component", FORBIDDEN_TRANSITIVE_PACKAGES)
def test_component_never_imports_forbidden_packages_transitively(component):
    import_chains = {module: module for module in list_modules(component)}
    pending_modules = list(import_chains)
    assert pending_modules
    while pending_modules:
        module = pending_modules.pop()
        for imported in find_imports(module) - import_chains.keys():
            import_chains[imported] = f"{import_chains[module]} -> {imported}"
            if imported in parse_modules():
                pending_modules.append(imported)
    violations = [import_chains[name] for name in FORBIDDEN_TRANSITIVE_PACKAGES[component] & import_chains.keys()]
    assert violations == []


def test_no_module_imports_a_peer_or_a_script():
    assert [module for module in parse_modules() if find_imports(module) & FORBIDDEN_PACKAGES] == []


def test_no_class_name_is_defined_twice():
    modules_by_class = defaultdict(list)
    for module, tree in parse_modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules_by_class[node.name].append(module)
    assert {name: modules for name, modules in modules_by_class.items() if len(modules) > 1} == {}


def test_each_private_torch_api_exists_and_is_used_by_one_module():
    modules_by_name = defaultdict(list)
    for module, tree in parse_modules().items():
        for name in find_private_torch_names(tree):
            modules_by_name[name].append(module)
    assert modules_by_name
    for name in modules_by_name:
        reduce(getattr, name.split(".")[1:], torch)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}
