"""`--config FILE`: default values of options from a TOML file."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from mtdist.errors import InputError

_PATH_KEYS = ("cohort", "manifest", "masks", "candidates", "model", "library", "scheduler_file")
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    "sources": (list, str),
    **dict.fromkeys((*_PATH_KEYS, "scheduler", "cluster"), (str,)),
    **dict.fromkeys(("report", "verify"), (bool,)),
    **dict.fromkeys(("timeout", "wait", "threshold", "false_marks_per_scan"), (float, int)),
    "workers": (int,),
}
_TYPE_NAMES = {
    list: "a list of paths",
    str: "a quoted string",
    bool: "true or false",
    float: "a number",
    int: "an integer",
}


def read_settings(path: Path) -> dict[str, Any]:
    """Read a settings file.

    Parameters
    ----------
    path : Path
        A TOML file. Relative paths in it are resolved against its directory.

    Returns
    -------
    dict
        Values by the commands' parameter names.

    Raises
    ------
    InputError
        If the file is unreadable, or has an unknown key or a value of the wrong type.
    """
    import tomllib  # `mtdist --help` does not need it

    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    settings = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in _VALUE_TYPES:
            known_keys = ", ".join(sorted(_VALUE_TYPES))
            raise InputError(f"{path}: unknown setting {key!r}; expected one of {known_keys}")
        if type(value) not in _VALUE_TYPES[name]:
            expected = _TYPE_NAMES[_VALUE_TYPES[name][0]]
            raise InputError(f"{path}: {key} must be {expected}, got {value!r}")
        if name == "sources":
            sources = [value] if isinstance(value, str) else value
            value = [_resolve_path(source, key, path) for source in sources]
        elif name in _PATH_KEYS and (name, value) != ("model", "starter"):
            value = _resolve_path(value, key, path)
        settings["kind" if name == "cluster" else name] = value
    return settings


def _resolve_path(value: Any, key: str, settings_path: Path) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{settings_path}: {key} must be a path, got {value!r}")
    return value if "://" in value else str(settings_path.parent / os.path.expanduser(value))


def _set_defaults(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        context.default_map = read_settings(path)


ConfigOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Read options from a TOML file.", is_eager=True, callback=_set_defaults
    ),
]
