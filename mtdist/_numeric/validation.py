"""Rules that validate parameter values."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

from numpy.random import RandomState

from mtdist.errors import InputError


class Rule(NamedTuple):
    """A constraint on a parameter. `first | second` allows what either rule allows.

    Parameters
    ----------
    text : str
        Describes the valid values. It completes the sentence "`name` must be".
    allows : callable
        Returns whether a value is valid.
    """

    text: str
    allows: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.text}, or {other.text}", lambda value: self.allows(value) or other.allows(value)
        )

    def check(self, name: str, value: Any) -> None:
        """Validate one parameter.

        Parameters
        ----------
        name : str
            The parameter's name, without backticks.
        value : object
            Its value.

        Raises
        ------
        InputError
            If the rule does not allow `value`.
        """
        if not self.allows(value):
            raise InputError(f"`{name}` must be {self.text}, got {value!r}")


def make_choice_rule(*choices: str) -> Rule:
    """Return a rule that allows only the listed strings.

    Parameters
    ----------
    *choices : str
        The valid values.

    Returns
    -------
    Rule
    """
    text = f"one of {', '.join(choices)}" if len(choices) > 1 else choices[0]
    return Rule(text, lambda value: isinstance(value, str) and value in choices)


def make_range_rule(low: float, high: float, *, integer: bool = False) -> Rule:
    """Return a rule that allows the numbers from `low` to `high`.

    Parameters
    ----------
    low, high : float
        The inclusive bounds.
    integer : bool, default False
        Whether to allow only integers.

    Returns
    -------
    Rule

    Examples
    --------
    >>> make_range_rule(0.5, 5).allows(7)
    False
    """
    number_type, noun = (Integral, "an integer") if integer else (Real, "a number")
    return Rule(
        f"{noun} from {low:.12g} to {high:.12g}",
        lambda value: isinstance(value, number_type) and low <= value <= high,  # type: ignore
    )


NONE = Rule("None", lambda value: value is None)
BOOLEAN = Rule("true or false", lambda value: isinstance(value, bool))
FINITE = Rule("a finite number", lambda value: isinstance(value, Real) and math.isfinite(value))
POSITIVE = Rule("a finite number > 0", lambda value: FINITE.allows(value) and value > 0)
NOT_NEGATIVE = Rule("a finite number >= 0", lambda value: FINITE.allows(value) and value >= 0)
COUNT = Rule("an integer >= 1", lambda value: isinstance(value, Integral) and int(value) >= 1)
SEED = (
    make_range_rule(0, 2**32 - 1, integer=True)
    | Rule("a RandomState", lambda value: isinstance(value, RandomState))
    | NONE
)
