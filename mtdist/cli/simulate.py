"""`mtdist simulate`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from mtdist.cli.options import (
    EXIT_SCAN_PROBLEMS,
    JsonOption,
    KindOption,
    SchedulerFileOption,
    SchedulerOption,
    WaitOption,
    WorkersOption,
    open_cluster,
    print_json,
    print_rows,
)
from mtdist.errors import InputError


def _make_option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def simulate(
    context: typer.Context,
    out: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory, or one to resume.")
    ],
    *,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same scans.")] = 0,
    polyps: Annotated[
        int | None,
        _make_option(metavar="N", help="Polyps per scan.  [default: random; 6 with --into]"),
    ] = None,
    kinds: Annotated[
        list[str] | None,
        _make_option("--kind", metavar="KIND", help="sessile, stalked, lobulated, flat or mass."),
    ] = None,
    diameters_mm: Annotated[
        tuple[float, float] | None,
        _make_option(metavar="LOW HIGH", help="Polyp diameters.  [default: 5 25]"),
    ] = None,
    patients: Annotated[
        int | None, _make_option(metavar="N", help="Phantoms: number of patients.  [default: 4]")
    ] = None,
    positions: Annotated[
        list[str] | None,
        _make_option("--position", metavar="supine|prone", help="Phantoms.  [default: both]"),
    ] = None,
    size: Annotated[
        str | None, _make_option(metavar="tiny|compact|full", help="Phantoms.  [default: full]")
    ] = None,
    tagged: Annotated[
        bool | None,
        _make_option("--tagged/--untagged", help="Phantoms: oral contrast.  [default: random]"),
    ] = None,
    slice_mm: Annotated[
        float | None,
        _make_option(metavar="MM", help="Phantoms: slice step.  [default: 1; random if compact]"),
    ] = None,
    noise_hu: Annotated[
        float | None, _make_option(metavar="HU", help="Phantoms: noise.  [default: 8 to 70]")
    ] = None,
    collapses: Annotated[
        int | None,
        _make_option(
            metavar="N", help="Phantoms: collapsed stretches per position.  [default: random]"
        ),
    ] = None,
    collapse_at: Annotated[
        tuple[float, float] | None,
        _make_option(
            metavar="FRACTION MM",
            help="Phantoms: the start and length of a stretch collapsed in both positions.",
        ),
    ] = None,
    ileum: Annotated[
        bool | None,
        _make_option(
            "--ileum/--no-ileum", help="Full phantoms: distended ileum.  [default: random]"
        ),
    ] = None,
    into: Annotated[
        list[Path] | None,
        _make_option(metavar="SOURCE", help="Implant polyps in copies of these scans instead."),
    ] = None,
    copies: Annotated[
        int | None, _make_option(metavar="N", help="With --into: copies per scan.  [default: 1]")
    ] = None,
    manifest: Annotated[
        Path | None,
        _make_option(metavar="CSV", help="With --into: path, scan_id, patient_id, position."),
    ] = None,
    truth: Annotated[
        Path | None,
        _make_option(metavar="CSV", help="With --into: real lesions, to avoid and to keep."),
    ] = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Write phantoms, or implant polyps in copies of your scans."""
    # Imported here so that `mtdist --help` does not load Numba and pandas.
    from mtdist.pipeline.simulate import implant_polyps, simulate_phantoms

    if collapses is not None and collapse_at:
        raise InputError("--collapses and --collapse-at cannot be combined")
    options = _drop_unset(seed=seed, polyps=polyps, kinds=kinds or None, diameters_mm=diameters_mm)
    implant_options = _drop_unset(copies=copies, manifest=manifest, truth=truth)
    phantom_options = _drop_unset(
        patients=patients,
        positions=positions or None,
        size=size,
        tagged=tagged,
        slice_mm=slice_mm,
        noise_hu=noise_hu,
        collapses=[collapse_at] if collapse_at else collapses,
        ileum=ileum,
    )
    if into and phantom_options:
        raise InputError(
            f"`{min(phantom_options)}` is for phantoms, and cannot be used with --into"
        )
    if implant_options and not into:
        raise InputError(f"`{min(implant_options)}` requires --into")
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        if into:
            table = implant_polyps(into, out, **options, **implant_options, client=cluster)
        else:
            table = simulate_phantoms(out, **options, **phantom_options, client=cluster)

    failures = table[table["status"] != "ok"]
    if as_json:
        print_json({"folder": out, "scans": table})
    else:
        print_rows(failures[["scan_id", "status", "reason"]])
        written_count = len(table) - len(failures)
        print(f"Wrote {written_count} scans with {table['lesions'].sum()} lesions to {out}.")
        if written_count:
            command = ["mtdist", "run", str(out), "--manifest", str(out / "manifest.csv")]
            print(f"Next: {shlex.join(command)} --cohort COHORT")
    if len(failures):
        raise typer.Exit(EXIT_SCAN_PROBLEMS)


def _drop_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
