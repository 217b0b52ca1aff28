from types import SimpleNamespace

import pandas as pd
import pytest

from mtdist import Cohort, run


@pytest.fixture(scope="session")
def reference_run(labelled_cohort, tmp_path_factory):
    """A run over the labelled cohort's images in this process, which others must equal."""
    cohort = tmp_path_factory.mktemp("reference_run") / "cohort"
    run(labelled_cohort.images, cohort, manifest=labelled_cohort.manifest)
    expected = Cohort(cohort)
    assert (expected.statuses()["marks"] > 0).all(skipna=False)

    def assert_same_tables(location):
        actual = Cohort(location)
        pd.testing.assert_frame_equal(actual.findings(), expected.findings(), check_exact=True)
        pd.testing.assert_frame_equal(actual.read_lesions(), expected.read_lesions())
        columns = ["scan_id", "patient_id", "status", "reason", "marks"]
        pd.testing.assert_frame_equal(actual.statuses()[columns], expected.statuses()[columns])

    return SimpleNamespace(
        cohort=cohort,
        images=labelled_cohort.images,
        manifest=labelled_cohort.manifest,
        arguments=[labelled_cohort.images, "--manifest", labelled_cohort.manifest],
        assert_same_tables=assert_same_tables,
    )
