"""The import rules of the package. Each is tested on the source, and on a violating example."""

import ast
import importlib
import re
import sys
import tomllib
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent
# A package or top-level module imports only those before it.
PACKAGE_ORDER = [
    "schema",
    "errors",
    "_numeric",
    "imaging",
    "evaluation",
    "regression",
    "neighbors",
    "colon",
    "anatomy",
    "massive",
    "adaptive",
    "simulate",
    "storage",
    "report",
    "execution",
    "incremental",
    "pipeline",
    "cli",
    "__main__",
]
CLUSTER_LIBRARIES = {"distributed", "dask_jobqueue", "dask.distributed"}
PUBLIC_API_LIBRARIES = {*CLUSTER_LIBRARIES, "threadpoolctl"}
CLI_LIBRARIES = {"typer", "lazy_loader"}
# Besides the pipeline, constants and `format_*` functions, the commands may import these names.
CLI_EXCEPTIONS = {
    *("Cluster", "make_executor"),  # the cluster options become a `client` argument
    *("Cohort", "count_statuses", "encode_table", "rank_grid_points"),  # for printing results
}
DISTRIBUTION_NAMES = {"PIL": "pillow", "skimage": "scikit-image", "sklearn": "scikit-learn"}
INDIRECT_DEPENDENCIES = {"cryptography"}  # distributed.Security.temporary imports it
DEVELOPMENT_EXTRAS = {"benchmarks", "docs", "lint", "test"}


class Import(NamedTuple):
    importer: str
    module: str
    name: str  # "" for `import module`
    is_eager: bool  # it runs when the importer is imported

    @property
    def path(self):
        return f"{self.module}.{self.name}".rstrip(".")

    @property
    def library(self):
        return self.module.partition(".")[0]

    def __str__(self):
        return f"{self.importer} imports {self.path}"


def get_package(module):
    """Return the part of a dotted name after "mtdist"."""
    return f"{module}.".split(".")[1]


def is_within(path, modules):
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def iterate_imports(importer, node, is_eager=True):
    if isinstance(node, ast.Import):
        yield from (Import(importer, alias.name, "", is_eager) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        yield from (Import(importer, module, alias.name, is_eager) for alias in node.names)
    elif not isinstance(node, ast.expr):
        is_typing_only = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
        is_deferred = is_typing_only or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for child in ast.iter_child_nodes(node):
            yield from iterate_imports(importer, child, is_eager and not is_deferred)


class SourceTree:
    """Parsed modules, from their text by path."""

    def __init__(self, texts):
        self.modules, self.imports, self.lazy_names = {}, [], {}
        for path, text in texts.items():
            module = re.sub(r"(/__init__)?\.pyi?$", "", path).replace("/", ".")
            syntax = ast.parse(text)
            imports = list(iterate_imports(module, syntax))
            if path.endswith(".pyi"):
                for each in imports:
                    target = each._replace(module=module + each.module)
                    self.lazy_names[f"{module}.{each.name}"] = target
            else:
                self.modules[module] = syntax
                self.imports += imports

    def resolve_module(self, statement):
        """Return the module that an import loads, following lazy stubs."""
        if statement.path in self.modules:
            return statement.path
        if statement.path in self.lazy_names:
            return self.resolve_module(self.lazy_names[statement.path])
        return statement.module

    def list_third_party_imports(self):
        excluded = {"", "mtdist", *sys.stdlib_module_names}
        return [each for each in self.imports if each.library not in excluded]


@cache
def read_source_tree():
    paths = [*ROOT.glob("mtdist/**/*.py"), *ROOT.glob("mtdist/**/*.pyi")]
    return SourceTree(
        {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    )


def find_relative_imports(tree):
    return [str(each) for each in tree.imports if each.module.startswith(".")]


def find_order_violations(tree):
    ranks = {package: rank for rank, package in enumerate(["", *PACKAGE_ORDER])}
    if unlisted := {get_package(module) for module in tree.modules} - set(ranks):
        return [f"{package} is not in PACKAGE_ORDER" for package in sorted(unlisted)]
    return [
        str(each)
        for each in tree.imports
        if each.library == "mtdist"
        and ranks[get_package(tree.resolve_module(each))] > ranks[get_package(each.importer)]
    ]


def find_cycles(tree):
    sorter = TopologicalSorter()
    for each in tree.imports:
        sorter.add(each.importer, tree.resolve_module(each))
    try:
        sorter.prepare()
    except CycleError as error:
        return [" is imported by ".join(error.args[1])]
    return []


def find_cluster_imports(tree):
    return [
        str(each)
        for each in tree.imports
        if is_within(each.path, CLUSTER_LIBRARIES) and get_package(each.importer) != "execution"
    ]


def find_numba_internals(tree):
    return [
        str(each)
        for each in tree.imports
        if each.library in ("numba", "llvmlite")
        and each.path != "numba.types"
        and get_package(each.importer) != "_numeric"
    ]


def is_exported(statement):
    # `import module` would hide from this test which names are used.
    if not statement.name or "._" in statement.path:
        return False
    module = importlib.import_module(statement.module)
    if hasattr(module, "__all__"):
        return statement.name in module.__all__
    value = getattr(module, statement.name)
    return statement.module == statement.library and not isinstance(value, type(module))


def find_unexported_imports(tree):
    imports = [each for each in tree.imports if is_within(each.path, PUBLIC_API_LIBRARIES)]
    return [str(each) for each in imports if not is_exported(each)]


def find_private_attributes(tree):
    """List the underscore attributes that code which handles those libraries does not define."""
    importers = {
        each.importer for each in tree.imports if is_within(each.path, PUBLIC_API_LIBRARIES)
    }
    nodes = [
        (module, node)
        for module, syntax in tree.modules.items()
        if module in importers or get_package(module) == "execution"
        for node in ast.walk(syntax)
    ]
    known = {"_exit", "_replace", "_asdict", "__init__", "__name__", "__file__", "__version__"}
    accesses = []
    for module, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            known.add(node.name)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
                known.add(node.attr)
            accesses.append((module, node.attr))
    return [f"{module} uses {name}" for module, name in accesses if name not in known]


def find_private_overrides(tree):
    violations = []
    for each in tree.imports:
        if not each.name or not is_within(each.path, PUBLIC_API_LIBRARIES):
            continue
        base = getattr(importlib.import_module(each.module), each.name)
        for node in ast.walk(tree.modules[each.importer]):
            if isinstance(node, ast.ClassDef) and each.name in map(ast.unparse, node.bases):
                names = [getattr(member, "name", "") for member in node.body]
                violations += [
                    f"{each.importer} overrides {each.name}.{name}"
                    for name in names
                    if re.match("_[a-z]", name) and hasattr(base, name)
                ]
    return violations


def find_heavy_cli_imports(tree):
    """List the third-party imports that importing a module of `cli` runs, however indirectly."""
    loaded, pending = set(), {module for module in tree.modules if get_package(module) == "cli"}
    while pending:
        loaded |= pending
        imports = [each for each in tree.imports if each.is_eager and each.importer in pending]
        parents = {module.rpartition(".")[0] for module in pending}
        pending = ({*map(tree.resolve_module, imports)} | parents) & set(tree.modules) - loaded
    return [
        str(each)
        for each in tree.list_third_party_imports()
        if each.is_eager and each.importer in loaded and each.library not in CLI_LIBRARIES
    ]


def find_pipeline_bypasses(tree):
    """List what the commands import from below the pipeline."""
    allowed = ["mtdist.cli", "mtdist.pipeline", "mtdist.errors", "mtdist.schema"]
    return [
        str(each)
        for each in tree.imports
        if get_package(each.importer) == "cli"
        and each.library == "mtdist"
        and not is_within(tree.resolve_module(each), allowed)
        and not re.fullmatch(r"[A-Z_\d]+|format_\w+|__version__", each.name)
        and each.name not in CLI_EXCEPTIONS
    ]


def normalize_requirement(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def find_dependency_mismatches(tree):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = set(map(normalize_requirement, project["dependencies"]))
    optional = {
        normalize_requirement(requirement)
        for extra, requirements in project["optional-dependencies"].items()
        if extra not in DEVELOPMENT_EXTRAS
        for requirement in requirements
    }
    used = INDIRECT_DEPENDENCIES | {
        normalize_requirement(DISTRIBUTION_NAMES.get(each.library, each.library))
        for each in tree.list_third_party_imports()
    }
    undeclared = [f"{name} is not declared" for name in sorted(used - required - optional)]
    return undeclared + [f"{name} is not used" for name in sorted(required - used)]


# Each rule, with source files that violate it and a part of the expected message.
EXAMPLES = [
    (find_relative_imports, {"colon/a.py": "from .b import c"}, "imports .b.c"),
    (find_order_violations, {"extra/a.py": ""}, "extra is not in"),
    (find_order_violations, {"colon/a.py": "def f():\n import mtdist.anatomy.b"}, "anatomy.b"),
    (
        find_order_violations,
        {"colon/a.py": "from mtdist import run", "__init__.pyi": "from .pipeline.b import run"},
        "imports mtdist.run",
    ),
    (
        find_cycles,
        {
            "colon/a.py": "from mtdist.colon import b",
            "colon/b.py": "def f():\n from mtdist.colon.a import c",
        },
        "mtdist.colon.b is imported by mtdist.colon.a",
    ),
    (
        find_cycles,
        {
            "colon/__init__.pyi": "from .a import f",
            "colon/a.py": "import mtdist.colon.b",
            "colon/b.py": "from mtdist.colon import f",
        },
        "mtdist.colon.a is imported by mtdist.colon.b",
    ),
    (find_cluster_imports, {"pipeline/a.py": "from distributed import Client"}, "Client"),
    (find_cluster_imports, {"pipeline/a.py": "from dask import distributed"}, "dask.distributed"),
    (find_cluster_imports, {"cli/a.py": "import dask_jobqueue"}, "dask_jobqueue"),
    (find_numba_internals, {"colon/a.py": "from numba.core import cgutils"}, "cgutils"),
    (find_numba_internals, {"colon/a.py": "from llvmlite import ir"}, "llvmlite.ir"),
    (find_unexported_imports, {"execution/a.py": "from distributed.utils import sync"}, "sync"),
    (find_unexported_imports, {"execution/a.py": "from dask_jobqueue import core"}, "core"),
    (find_unexported_imports, {"_numeric/a.py": "from threadpoolctl import _realpath"}, "_real"),
    (find_private_attributes, {"execution/a.py": "client._scheduler_identity"}, "_scheduler"),
    (find_private_attributes, {"execution/a.py": "Client.__new__(Client)"}, "__new__"),
    (
        find_private_overrides,
        {"execution/a.py": "from distributed import Client\nclass A(Client):\n def _close(): 0"},
        "Client._close",
    ),
    (
        find_heavy_cli_imports,
        {
            "cli/a.py": "from mtdist.pipeline.b import run",
            "pipeline/b.py": "",
            "pipeline/__init__.py": "import pandas",
        },
        "mtdist.pipeline imports pandas",
    ),
    (
        find_pipeline_bypasses,
        {"cli/a.py": "def f():\n from mtdist.colon import find_lumen"},
        "find_lumen",
    ),
    (find_dependency_mismatches, {"colon/a.py": "import hypothesis"}, "hypothesis is not declared"),
    (find_dependency_mismatches, {"colon/a.py": ""}, "numpy is not used"),
]


@pytest.mark.parametrize("rule", list(dict.fromkeys(rule for rule, _, _ in EXAMPLES)))
def test_source_follows_rule(rule):
    assert rule(read_source_tree()) == []


@pytest.mark.parametrize(("rule", "texts", "expected"), EXAMPLES)
def test_rule_reports_violating_example(rule, texts, expected):
    tree = SourceTree({f"mtdist/{path}": text for path, text in texts.items()})
    assert expected in "\n".join(rule(tree))
