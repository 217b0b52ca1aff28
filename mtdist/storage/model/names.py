"""The names in a model file, and the Python names that they stand for.

The stored names never change. To rename a class or an attribute, edit only its
Python name here. Classes are named by strings, so that a model imports only those that it uses.
"""

from typing import NamedTuple


class StoredClass(NamedTuple):
    """A class that a model file may contain."""

    path: str  # "module:class"
    # Python names by stored name. None for a scikit-learn class, which defines its own state.
    attributes: dict[str, str] | None = None


def _map_attributes(same_names: str, /, **python_names: str) -> dict[str, str]:
    """Map each of the space-separated `same_names` to itself, and add the other names."""
    return {name: name for name in same_names.split()} | python_names


_KERNEL_FIT = _map_attributes(
    "n_features_in_ weights_ intercept_ float32_reach_", centres_="centers_"
)

STORED_CLASSES = {
    "Detector": StoredClass(
        "mtdist.massive.detector:Detector",
        _map_attributes(
            "features discriminant cutoff threshold description patients",
            views="scorers",
            final="final_classifier",
            uncertainty="has_uncertainty",
        ),
    ),
    "BoostedTrees": StoredClass(
        "mtdist.massive.trees:BoostedTrees",
        _map_attributes(
            "roots_ children_ features_ values_", count="tree_count", cuts_="thresholds_"
        ),
    ),
    "CubeScorer": StoredClass(
        "mtdist.massive.scoring:CubeScorer",
        _map_attributes("regressor patch_radius sigma_w width step"),
    ),
    "CubeSpec": StoredClass(
        "mtdist.colon:CubeSpec", _map_attributes("size voxel_mm growth aligned contrast")
    ),
    "FinalClassifier": StoredClass(
        "mtdist.massive.final:FinalClassifier",
        _map_attributes(
            "scaler_ coef_ intercept_ trees_ hidden_weights_ hidden_bias_ output_weights_ "
            "output_bias_",
            networks="network_count",
            hidden="hidden_size",
            trees="tree_count",
            trust_="nonlinear_weight_",
        ),
    ),
    "MixedExperts": StoredClass(
        "mtdist.massive.experts:MixedExperts", _map_attributes("experts mixer")
    ),
    "PatientDigests": StoredClass(
        "mtdist.massive.patients:PatientDigests", _map_attributes("salt digests")
    ),
    "QuadraticDiscriminant": StoredClass(
        "mtdist.massive.discriminant:QuadraticDiscriminant",
        _map_attributes("shrinkage scaler_ means_ precisions_ log_determinants_"),
    ),
    "ResidualClassifier": StoredClass(  # since format 2
        "mtdist.massive.residual:ResidualClassifier", _map_attributes("initial scaler weights bias")
    ),
    "SoftScaler": StoredClass(
        "mtdist.massive.discriminant:SoftScaler", _map_attributes("gain_", centre_="center_")
    ),
    "CompactKernelRegressor": StoredClass(
        "mtdist.regression:CompactKernelRegressor",
        _KERNEL_FIT | _map_attributes("n_centres sigma alpha random_state sigma_"),
    ),
    "Expansion": StoredClass(
        "mtdist.regression:Expansion",
        _map_attributes(
            "kernel weights intercept", centres="centers", float32_reach="float32_limit"
        ),
    ),
    "Kernel": StoredClass("mtdist.regression:Kernel", _map_attributes("name length shape linear")),
    "KernelGPR": StoredClass(
        "mtdist.regression:KernelGPR",
        _KERNEL_FIT
        | _map_attributes(
            "covariance length amplitude noise n_active n_search random_state "
            "log_marginal_likelihood_ hyperparameters_ variance_factor_"
        ),
    ),
    "KernelSVR": StoredClass(
        "mtdist.regression:KernelSVR",
        _KERNEL_FIT
        | _map_attributes(
            "kernel sigma C epsilon degree a b tol max_iter n_iter_ dual_objective_ converged_ "
            "support_"
        ),
    ),
    "NeuralRegressor": StoredClass(
        "mtdist.regression:NeuralRegressor",
        _map_attributes(
            "n_hidden alpha max_iter random_state n_features_in_ mean_ hidden_weights_ "
            "hidden_biases_ weights_ intercept_ n_iter_"
        ),
    ),
    "ReducedRegressor": StoredClass(
        "mtdist.regression:ReducedRegressor",
        _map_attributes(
            "regressor method n_components n_neighbours random_state n_features_in_ mean_ "
            "projection_ regressor_ landmarks_ width_"
        ),
    ),
    "ElasticNet": StoredClass("sklearn.linear_model:ElasticNet"),
    "KernelRidge": StoredClass("sklearn.kernel_ridge:KernelRidge"),
    "Lasso": StoredClass("sklearn.linear_model:Lasso"),
    "LinearRegression": StoredClass("sklearn.linear_model:LinearRegression"),
    "LogisticRegression": StoredClass("sklearn.linear_model:LogisticRegression"),
    "Nystroem": StoredClass("sklearn.kernel_approximation:Nystroem"),
    "PCA": StoredClass("sklearn.decomposition:PCA"),
    "Pipeline": StoredClass("sklearn.pipeline:Pipeline"),
    "RBFSampler": StoredClass("sklearn.kernel_approximation:RBFSampler"),
    "Ridge": StoredClass("sklearn.linear_model:Ridge"),
    "StandardScaler": StoredClass("sklearn.preprocessing:StandardScaler"),
}
