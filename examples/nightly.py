"""Keep a cohort up to date with a growing archive, by making the same call every night."""

from pathlib import Path

import mtdist
from mtdist.imaging import write_nifti
from mtdist.simulate import phantom

ARCHIVE, COHORT = Path("nightly-example/archive"), Path("nightly-example/cohort")


def add_scans(*seeds):
    # Tiny phantoms are fast, but they are not whole colons, so their status is "incomplete".
    ARCHIVE.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        write_nifti(phantom(seed, size="tiny").volume, ARCHIVE / f"patient-{seed}.nii")


def update_cohort():
    # On a cluster, a scan that crashes or hangs fails alone. No worker starts if nothing is new.
    with mtdist.Cluster() as cluster:
        record = mtdist.run(ARCHIVE, COHORT, client=cluster).attrs["run"]
    print(f"Run {record['run']} planned {record['planned']}. Statuses: {record['scans']}")


if __name__ == "__main__":
    add_scans(1, 2)
    update_cohort()
    update_cohort()

    add_scans(3)
    print(mtdist.run(ARCHIVE, COHORT, dry_run=True).to_string(index=False))
    update_cohort()
    print(mtdist.diff(COHORT).to_string(index=False))

    # The file stays in the archive, but later runs exclude its patient.
    mtdist.remove_patients(COHORT, "patient-1")
    update_cohort()
