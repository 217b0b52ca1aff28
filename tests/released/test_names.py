"""Every name that the manual and the examples of mtdist 0.1.0 show must remain importable."""

import inspect
from pkgutil import resolve_name

import pytest

NAMES = {
    "mtdist": """
        CaseAdaptiveClassifier CaseLibrary Cluster Cohort InputError KernelGPR KernelSVR
        MassiveTrainingClassifier MixtureOfExperts adapt_experiment adapt_predict add_to_library
        build_library demo detect diff evaluate export forget_scans implant_polyps ingest
        library_from_cohort load_model open_library readmit_patients remove_from_library
        remove_patients roc run save_library score show_library simulate_phantoms status sweep
        train write_cohort_report
        Cohort.candidates Cohort.findings Cohort.lumen Cohort.scored Cohort.statuses Cohort.volume
        Cohort.volume_url Cluster.client
        CaseAdaptiveClassifier.adapt CaseAdaptiveClassifier.decision_function
        CaseLibrary.append CaseLibrary.query CaseLibrary.without
        MassiveTrainingClassifier.decision_function MassiveTrainingClassifier.output_volumes
        MassiveTrainingClassifier.scores
    """,
    "mtdist.colon": "CubeSpec FEATURES detect",
    "mtdist.evaluation": """
        auc auc_covariance false_positives_removed froc match_marks roc_curve sensitivity_at
    """,
    "mtdist.evaluation.binormal": "fit_binormal",
    "mtdist.evaluation.paired_binormal": "fit_paired_binormal",
    "mtdist.imaging": "find_scans read_scan write_nifti",
    "mtdist.massive": "Recipe fit_detector make_recipe",
    "mtdist.massive.settings": "with_settings",
    "mtdist.pipeline.bootstrap": "bootstrap_areas",
    "mtdist.pipeline.cohort_cubes": "CohortCubes.of CohortCubes.seen_as",
    "mtdist.pipeline.labelled": "label_cohort",
    "mtdist.regression": """
        CompactKernelRegressor.accumulate CompactKernelRegressor.choose_centres
        CompactKernelRegressor.solve Expansion.predict_patches KernelGPR KernelSVR.dual_coef_
        KernelSVR.expansion KernelSVR.support_vectors_ NeuralRegressor ReducedRegressor.reduce
    """,
    "mtdist.report.plots": "histogram_figure new_figure save_figure",
    "mtdist.report.sheet": "write_findings_png",
    "mtdist.simulate": "implant phantom",
    "mtdist.storage.tables": "read_table write_table",
    "mtdist.storage.volumes": "open_volume write_volume",
}
# The parameters that those pages and examples pass by keyword.
PARAMETERS = {
    "mtdist:CaseAdaptiveClassifier": "k prior alpha smoothness width pull",
    "mtdist:CaseAdaptiveClassifier.fit": "library groups",
    "mtdist:CaseLibrary": "groups standardise",
    "mtdist:CaseLibrary.query": "k groups",
    "mtdist:Cluster": "workers scheduler scheduler_file wait kind",
    "mtdist:MassiveTrainingClassifier.scores": "sigma_w",
    "mtdist:KernelGPR": "covariance length amplitude noise n_active n_search",
    "mtdist:KernelSVR": "kernel sigma C epsilon degree a b tol max_iter",
    "mtdist:adapt_experiment": "out",
    "mtdist:adapt_predict": "similar",
    "mtdist:build_library": "replace",
    "mtdist:evaluate": "out client",
    "mtdist:ingest": "manifest client",
    "mtdist:open_library": "client",
    "mtdist:roc": "group out resamples",
    "mtdist:run": "model client manifest report dry_run",
    "mtdist:save_library": "append",
    "mtdist:simulate_phantoms": "seed size positions client",
    "mtdist:sweep": "grid preset settings client",
    "mtdist:train": "out method settings return_model",
    "mtdist.colon:CubeSpec": "aligned",
    "mtdist.regression:CompactKernelRegressor": "n_centres sigma alpha",
    "mtdist.regression:NeuralRegressor": "n_hidden alpha max_iter",
    "mtdist.regression:ReducedRegressor": "regressor method n_components n_neighbours",
    "mtdist.simulate:implant": "count seed position avoid_mm diameters_mm lumen",
    "mtdist.simulate:phantom": "tagged polyps lumen size slice_mm",
    "mtdist.storage.tables:read_table": "text numbers labels",
}


@pytest.mark.parametrize("module_name", NAMES)
def test_released_names_import(module_name):
    for name in NAMES[module_name].split():
        assert resolve_name(f"{module_name}:{name}") is not None


@pytest.mark.parametrize("name", PARAMETERS)
def test_released_parameters_remain(name):
    assert set(PARAMETERS[name].split()) <= set(inspect.signature(resolve_name(name)).parameters)
