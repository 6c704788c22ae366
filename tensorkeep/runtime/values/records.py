"""Dataclasses and pydantic models, which are stored as a dict of their attributes."""

import copy
import dataclasses
import datetime
import sys
import types
from typing import Any


def is_record_type(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or _is_model_type(kind)


def _is_model_type(kind: type) -> bool:
    model = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return model is not None and issubclass(kind, model) and hasattr(kind, "model_fields")


def is_url_type(kind: type) -> bool:
    return any(
        base.__module__ == "pydantic.networks" and "Url" in base.__name__ for base in kind.__mro__
    )


def stand_in(value: Any) -> object | None:
    """What is stored for a URL or a time zone that pydantic has parsed. None for all else."""
    if type(value) is getattr(sys.modules.get("pydantic_core"), "TzInfo", None):
        return datetime.timezone(value.utcoffset(None))
    return str(value) if is_url_type(type(value)) else None


def is_frozen(record: Any) -> bool:
    if _is_model_type(type(record)):
        return bool(type(record).model_config.get("frozen"))
    return bool(record.__dataclass_params__.frozen)


def fields_of(kind: Any) -> list[str]:
    """The attributes that the class declares as its data."""
    if _is_model_type(kind):
        return list(kind.model_fields)
    return [field.name for field in dataclasses.fields(kind)]


def attributes_of(record: Any) -> dict[str, Any]:
    """The fields that are set, and then all other attributes."""
    fields = {n: getattr(record, n) for n in fields_of(type(record)) if hasattr(record, n)}
    if _is_model_type(type(record)):
        return fields | (record.__pydantic_extra__ or {}) | (record.__pydantic_private__ or {})
    others = instance_attributes(record).items()
    return fields | {n: v for n, v in others if n not in fields and not n.startswith("__")}


def instance_attributes(value: object) -> dict[str, Any]:
    """What is in the `__dict__` and the slots of any object."""
    state = object.__getstate__(value)
    parts: tuple[Any, ...] = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts for name, item in (part or {}).items()}


def takes_attribute(record: Any, name: object) -> bool:
    """Whether a stored attribute can be set on `record`, without hiding a method, say."""
    kind = type(record)
    if not isinstance(name, str) or name.startswith("__"):
        return False
    if name in fields_of(kind):
        return True
    if _is_model_type(kind):
        return name in kind.__private_attributes__ or record.__pydantic_extra__ is not None
    inherited = getattr(kind, name, None)
    if isinstance(inherited, types.MemberDescriptorType):  # A slot.
        return True
    is_code = callable(inherited) or isinstance(inherited, property)
    return hasattr(record, "__dict__") and not is_code


def blank(kind: Any, values: dict[str, Any]) -> Any:
    """An instance to give `values` to. No validator runs, since they were validated once."""
    return kind.model_construct(**values) if _is_model_type(kind) else object.__new__(kind)


def with_attributes(original: Any, attributes: dict[str, Any]) -> Any:
    """`original` with these attributes set, or a copy if it is frozen."""
    is_model = _is_model_type(type(original))
    record = copy.copy(original) if is_frozen(original) else original
    for name, value in attributes.items():
        (_set_on_model if is_model else object.__setattr__)(record, name, value)
    return record


def _set_on_model(model: Any, name: str, value: object) -> None:
    if name in type(model).__private_attributes__:
        model.__pydantic_private__[name] = value
    else:
        is_field = name in type(model).model_fields
        (vars(model) if is_field else model.__pydantic_extra__)[name] = value
        model.__pydantic_fields_set__.add(name)
