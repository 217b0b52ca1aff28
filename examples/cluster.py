"""Run the stages one by one on a Dask cluster. `mtdist.run` does all three in one pass."""

from pathlib import Path

import mtdist
from mtdist.imaging import write_nifti
from mtdist.simulate import phantom

if __name__ == "__main__":
    scans, cohort = Path("cluster-example/scans"), Path("cluster-example/cohort")
    scans.mkdir(parents=True, exist_ok=True)
    for seed in range(4):
        write_nifti(phantom(seed, size="tiny").volume, scans / f"{seed}.nii")

    # Or Cluster(scheduler="tls://..."), Cluster(kind="slurm"), or your own distributed.Client.
    # Every worker must see the scans and the cohort at the same paths.
    with mtdist.Cluster(workers=2) as cluster:
        mtdist.ingest(scans, cohort, client=cluster)
        mtdist.detect(cohort, client=cluster)
        statuses = mtdist.score(cohort, client=cluster)

    print(statuses[["scan_id", "status", "candidates", "marks"]].to_string(index=False))
    print("Seconds in each stage of the last run:", statuses.attrs["run"]["stage_seconds"])
