"""Find polyps on one machine. A patient's two phantoms stand in for your own directory of DICOM."""

import mtdist

SCANS, COHORT = "laptop-example/scans", "laptop-example/cohort"

if __name__ == "__main__":
    mtdist.simulate_phantoms(SCANS, patients=1, size="tiny", seed=1)

    # With no client, the tasks run on this process's threads. DICOM would need no manifest.
    mtdist.run(SCANS, COHORT, manifest=f"{SCANS}/manifest.csv")
    cohort = mtdist.Cohort(COHORT)

    # An exam with no mark is negative only if its status is "ok", which needs the whole colon.
    # A tiny phantom has only a short part of one, so this exam is "incomplete".
    exams = cohort.read_exams()
    print(exams[["patient_id", "status", "reason_codes", "marks"]].to_string(index=False))

    lesions = cohort.read_lesions().query("marked")
    print(lesions[["lesion_id", "diameter_mm", "scan_count", "score"]].to_string(index=False))
    print(f"Open {COHORT}/report/index.html")
