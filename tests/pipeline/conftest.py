import os
import shutil
from dataclasses import replace

import pytest

import mtdist as package
from mtdist.imaging import write_nifti
from mtdist.simulate import phantom
from mtdist.storage.model.file import STARTER_MODEL, load_model, save_model
from tests.pipeline.processes import Processes
from tests.pipeline.scans import read_tables


@pytest.fixture(scope="session")
def phantoms():
    options = {"size": "tiny", "kinds": ["sessile"], "diameters_mm": (8, 14)}
    return {name: phantom(seed, **options) for seed, name in enumerate("abc")}


@pytest.fixture(scope="session")
def images(phantoms, tmp_path_factory):
    """a.nii, b.nii and c.nii, which no test may change."""
    directory = tmp_path_factory.mktemp("images")
    for name, scan in phantoms.items():
        write_nifti(scan.volume, directory / f"{name}.nii")
    return directory


@pytest.fixture
def source(images, tmp_path):
    """A copy of the images that a test may change."""
    return shutil.copytree(images, tmp_path / "source")


@pytest.fixture
def cohort(tmp_path):
    return tmp_path / "cohort"


@pytest.fixture(scope="session")
def expected_tables(images, tmp_path_factory):
    """status.csv and findings.csv of the images, from one process and with no report."""
    directory = tmp_path_factory.mktemp("expected_tables")
    assert package.run(images, directory, report=False)["marks"].min() > 0
    return read_tables(directory)


@pytest.fixture(scope="session")
def strict_model(tmp_path_factory):
    """The starter model with a threshold that nothing reaches."""
    path = tmp_path_factory.mktemp("model") / "strict.mtdist"
    save_model(replace(load_model(STARTER_MODEL), threshold=2.0, description="strict"), path)
    return path


@pytest.fixture
def processes(tmp_path):
    if os.name != "posix":
        pytest.skip("needs POSIX signals")
    with Processes(tmp_path / "control") as started:
        yield started
