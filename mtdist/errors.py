"""The error that users are meant to read."""

from mtdist.schema import ReasonCode


class InputError(ValueError):
    """Invalid arguments or input. Commands print the message and exit with code 2.

    Parameters
    ----------
    message : str
        Names the input and the cause. A parameter's name is written in backticks, which the
        command line replaces with its option.
    code : ReasonCode, optional
        The reason code of a scan that fails with this error.
    """

    def __init__(self, message: str, code: ReasonCode = ReasonCode.INVALID_INPUT) -> None:
        super().__init__(message)
        self.code = code
