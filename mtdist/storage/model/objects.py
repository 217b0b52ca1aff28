"""Conversion between fitted objects and JSON with arrays. Only listed classes are instantiated."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np

from mtdist.errors import InputError
from mtdist.storage.model.names import STORED_CLASSES


class UnsupportedClassError(InputError):
    """A model contains an object that a model file cannot store."""

    def __init__(self, object_type: type) -> None:
        super().__init__(
            f"a model file cannot store the class {object_type.__name__}. Call train with "
            "return_model=True and no `out`, and pass the returned model to run"
        )


def encode_object(root: Any) -> tuple[Any, list[np.ndarray]]:
    """Convert an object to a JSON tree with the stored names.

    Parameters
    ----------
    root : object
        Built from scalars, containers, numeric arrays and the classes in `STORED_CLASSES`.

    Returns
    -------
    tree : object
        The JSON value.
    arrays : list of ndarray
        The arrays, to which `tree` refers by index.

    Raises
    ------
    UnsupportedClassError
        If `root` contains another class.
    """
    arrays: list[np.ndarray] = []

    def encode_value(value: Any) -> Any:
        value_type = type(value)
        if isinstance(value, np.generic):
            return encode_value(value.item())
        if value is None or value_type in (bool, int, float, str):
            return value
        if value_type is list:
            return [encode_value(item) for item in value]
        if value_type is tuple:
            return {"tuple": encode_value(list(value))}
        if value_type is dict:
            return {"dict": encode_value([list(pair) for pair in value.items()])}
        if value_type is np.ndarray and not value.dtype.hasobject:
            arrays.append(value)
            return {"array": len(arrays) - 1}
        class_name, state = _get_stored_state(value)
        return {"class": class_name, "state": {name: encode_value(state[name]) for name in state}}

    return encode_value(root), arrays


def decode_object(tree: Any, read_array: Callable[[int], np.ndarray]) -> Any:
    """Invert `encode_object`. `read_array` returns the array with an index."""
    match tree:
        case list():
            return [decode_object(item, read_array) for item in tree]
        case {"tuple": items}:
            return tuple(decode_object(items, read_array))
        case {"dict": pairs}:
            return dict(decode_object(pairs, read_array))
        case {"array": index}:
            return read_array(index)
        case dict():
            state = {name: decode_object(item, read_array) for name, item in tree["state"].items()}
            return _instantiate_class(tree["class"], state)
    return tree


def _get_stored_state(value: Any) -> tuple[str, dict[str, Any]]:
    """Return the stored name of an object's class, and its attributes by stored name."""
    class_name = _find_stored_name(type(value))
    if is_dataclass(value):
        state = {field.name: getattr(value, field.name) for field in fields(value)}
        state.pop("false_marks", None)  # a Detector's curve is stored in the header
    else:
        state = value.__getstate__() or {}
    if attributes := STORED_CLASSES[class_name].attributes:
        stored_names = {python_name: name for name, python_name in attributes.items()}
        state = {stored_names[name]: item for name, item in state.items()}
    return class_name, state


def _find_stored_name(object_type: type) -> str:
    for name, (path, _) in STORED_CLASSES.items():
        # Comparing names first avoids importing the other classes.
        if path.endswith(f":{object_type.__name__}") and resolve_name(path) is object_type:
            return name
    raise UnsupportedClassError(object_type)


def _instantiate_class(class_name: str, state: dict[str, Any]) -> Any:
    if class_name not in STORED_CLASSES:
        raise InputError(f"it contains a {class_name!r}, which this version of mtdist cannot load")
    path, attributes = STORED_CLASSES[class_name]
    object_type = resolve_name(path)
    if attributes:
        state = {attributes[name]: item for name, item in state.items()}
    if is_dataclass(object_type):
        return object_type(**state)  # type: ignore[operator]
    instance = object.__new__(object_type)
    if attributes:
        vars(instance).update(state)
    else:
        instance.__setstate__(state)
    return instance
