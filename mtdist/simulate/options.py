"""Validation of the simulator's parameters, before any work is done."""

from collections.abc import Sequence
from numbers import Integral

from mtdist._numeric.validation import NONE, Rule, make_choice_rule, make_range_rule
from mtdist.errors import InputError
from mtdist.simulate.body import SIZES
from mtdist.simulate.collapse import Collapses
from mtdist.simulate.polyps import KINDS
from mtdist.simulate.scene import POSITIONS


def _make_pair_rule(text: str, first: Rule, second: Rule) -> Rule:
    return Rule(
        f"{text} of {first.text} and {second.text}",
        lambda pair: (
            hasattr(pair, "__len__")
            and len(pair) == 2
            and first.allows(pair[0])
            and second.allows(pair[1])
        ),
    )


_SEED = Rule("an integer >= 0", lambda value: isinstance(value, Integral) and int(value) >= 0)
_DIAMETERS = _make_pair_rule("a pair", make_range_rule(3, 30), make_range_rule(3, 30))
_STRETCH = _make_pair_rule(
    "(start_fraction, length_mm) pairs", make_range_rule(0, 1), make_range_rule(5, 500)
)


def validate_polyp_options(
    seed: int,
    polyps: int | None,
    kinds: Sequence[str] | None,
    diameters_mm: tuple[float, float] | None,
    count_name: str = "polyps",
) -> None:
    """Validate the parameters that phantoms and implants have in common.

    Parameters
    ----------
    seed, polyps, kinds, diameters_mm
        See `phantom`.
    count_name : str, default "polyps"
        The name of `polyps` in the error message.

    Raises
    ------
    InputError
        If a value is invalid.
    """
    _SEED.check("seed", seed)
    if polyps is not None:
        make_range_rule(0, 100, integer=True).check(count_name, polyps)
    if kinds is not None:
        if len(kinds) == 0 or isinstance(kinds, str):
            raise InputError(f"`kinds` must list some of {', '.join(KINDS)}, got {kinds!r}")
        for kind in kinds:
            make_choice_rule(*KINDS).check("kinds", kind)
    if diameters_mm is not None:
        _DIAMETERS.check("diameters_mm", diameters_mm)
        if diameters_mm[0] > diameters_mm[1]:
            raise InputError(f"`diameters_mm` must have the smaller first, got {diameters_mm!r}")


def validate_phantom_options(
    position: str,
    size: str,
    slice_mm: float | None,
    noise_hu: float | None,
    collapses: Collapses,
    ileum: bool | None,
) -> None:
    """Validate the parameters that only phantoms have.

    Parameters
    ----------
    position, size, slice_mm, noise_hu, collapses, ileum
        See `phantom`.

    Raises
    ------
    InputError
        If a value is invalid.
    """
    make_choice_rule(*POSITIONS).check("position", position)
    make_choice_rule(*SIZES).check("size", size)
    (make_range_rule(0.5, 5) | NONE).check("slice_mm", slice_mm)
    (make_range_rule(0, 200) | NONE).check("noise_hu", noise_hu)
    if isinstance(collapses, Sequence):
        for stretch in collapses:
            _STRETCH.check("collapses", stretch)
    elif collapses is not None:
        make_range_rule(0, 6, integer=True).check("collapses", collapses)
    if collapses and size == "tiny":
        raise InputError("`collapses` requires `size` to be compact or full, got 'tiny'")
    if ileum and size != "full":
        raise InputError(f"`ileum` requires `size` to be full, got {size!r}")
