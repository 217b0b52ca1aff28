"""A Dask preload that makes a worker log its stages, and inject the faults that a test requests.

A file `SCAN.STAGE` in the control directory says what happens before that stage of that scan:
`crash`, `hang`, or `wait` until the file is deleted.
"""

import ctypes
import os
import time
from pathlib import Path


def inject_fault(scan_id, stage):
    control_directory = Path(os.environ["FAULT_CONTROL_DIRECTORY"])
    fault_file = control_directory / f"{scan_id}.{stage}"
    fault = fault_file.read_text() if fault_file.exists() else ""
    with (control_directory / "log").open("a") as log:
        log.write(f"{fault_file.name} {os.getpid()}\n")
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "hang":
        ctypes.PyDLL(None).sleep(3600)  # holds the GIL, so the worker cannot even send heartbeats
    while fault == "wait" and fault_file.exists():
        time.sleep(0.02)


def dask_setup(worker):
    from mtdist.incremental.scan_runner import add_stage_callback

    add_stage_callback(inject_fault)
