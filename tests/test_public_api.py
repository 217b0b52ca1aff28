"""The exported names complete in an editor, have types, and are documented."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jedi
import pytest
from numpydoc.docscrape import NumpyDocString

import mtdist

ROOT = Path(__file__).parent.parent


def find_modules(pattern, text):
    """Return the dotted names of the source files that match `pattern` and contain `text`."""
    paths = [path for path in ROOT.glob(pattern) if text in path.read_text(encoding="utf-8")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    return sorted(name.removesuffix(".__init__") for name in names)


PACKAGES = find_modules("mtdist/**/__init__.py", "__all__")


def get_exports(package):
    module = importlib.import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def list_undocumented_parameters(value):
    sections = NumpyDocString(inspect.cleandoc(value.__doc__))
    # The fields of a result class are its parameters, and are documented as attributes.
    entries = [*sections["Parameters"], *sections["Other Parameters"], *sections["Attributes"]]
    # numpydoc parses a line without a colon as a type in some sections.
    documented = re.findall(r"\w+", " ".join(entry.name or entry.type for entry in entries))
    return [name for name in inspect.signature(value).parameters if name not in documented]


def test_jedi_completes_every_export():
    project = jedi.Project(ROOT)
    script = jedi.Script(
        "import mtdist\nmtdist.", project=project, environment=jedi.InterpreterEnvironment()
    )
    completions = {completion.name: completion for completion in script.complete()}
    assert set(mtdist.__all__) - set(completions) == set()
    for name, value in get_exports("mtdist").items():
        assert completions[name].type == ("class" if inspect.isclass(value) else "function"), name


def test_mypy_infers_signature_of_every_export(tmp_path):
    pytest.importorskip("mypy")
    assert (ROOT / "mtdist" / "py.typed").exists()
    script = tmp_path / "user_script.py"
    lines = ["import mtdist", *(f"reveal_type(mtdist.{name})" for name in mtdist.__all__)]
    script.write_text("\n".join(lines))
    # In the repository's root, this reuses the cache of an earlier `mypy`.
    command = [sys.executable, "-m", "mypy", script]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    types = re.findall(r'user_script.py:\d+: note: Revealed type is "(.*)"', process.stdout)
    assert len(types) == len(mtdist.__all__), process.stdout + process.stderr
    for name, revealed in zip(mtdist.__all__, types, strict=True):
        parameters = inspect.signature(getattr(mtdist, name)).parameters
        assert re.findall(r"(\w+): ", revealed) == list(parameters), (name, revealed)


@pytest.mark.parametrize("package", PACKAGES)
def test_docstrings_document_every_parameter(package):
    exports = {name: value for name, value in get_exports(package).items() if callable(value)}
    assert [name for name, value in exports.items() if not value.__doc__] == []
    undocumented = {name: list_undocumented_parameters(value) for name, value in exports.items()}
    assert {name: parameters for name, parameters in undocumented.items() if parameters} == {}


def test_list_undocumented_parameters_reports_missing_entry():
    def crop_volume(volume, start, stop, *, copy=False):
        """Crop a volume, and mention `copy` only here.

        Parameters
        ----------
        start, stop : int
            The range.
        """

    assert list_undocumented_parameters(crop_volume) == ["volume", "copy"]


@pytest.mark.parametrize("module", find_modules("mtdist/**/*.py", ">>> "))
def test_doctests_pass(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testmod(importlib.import_module(module), verbose=False).failed == 0
