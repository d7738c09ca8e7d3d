"""Reads a request's JSON, and words what is wrong with it."""

import json
from typing import Any, TypeVar

from pydantic import ValidationError

from octavo.server.common.schemas import Body
from octavo.server.core import limits
from octavo.server.core.errors import ApiError
from octavo.spec.errors import RequestError, first_line, shown
from octavo.spec.sampling import valid_text

B = TypeVar("B", bound=Body)


def check_size(size: int, most: int = limits.BODY_BYTES) -> None:
    if size > most:
        raise ApiError(413, f"the request is larger than {most} bytes. Send less.")


def read_object(data: bytes | bytearray) -> dict[str, Any]:
    check_size(len(data))
    try:
        value = json.loads(data)
    except RecursionError:
        raise RequestError(f"the request nests deeper than {limits.NESTING} levels.") from None
    except ValueError as error:
        raise RequestError(f"the request is not JSON in UTF-8 ({first_line(error)}).") from None
    if not isinstance(value, dict):
        raise RequestError(f"the request must be a JSON object, not {shown(value)}.")
    return value


def validate(fields: dict[str, Any], kind: type[B]) -> B:
    if len(fields) > limits.FIELDS:
        raise RequestError(f"the request has more than {limits.FIELDS} fields.")
    for name, value in fields.items():
        _check_values(valid_text("a field's name", name)[:80], value)
    return build(fields, kind)


def build(fields: dict[str, Any], kind: type[B]) -> B:
    """Of values that have been checked."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _reword(error, fields) from None


def _check_values(name: str, value: Any) -> None:
    """Refuses deep nesting and text that is not Unicode, wherever they hide."""
    level = [value]
    for _ in range(limits.NESTING):
        inner: list[Any] = []
        for each in level:
            if isinstance(each, str):
                valid_text(name, each)
            elif isinstance(each, dict):
                inner += [*each, *each.values()]
            elif isinstance(each, list):
                inner += each
        if not (level := inner):
            return
    raise RequestError(f"{name} nests deeper than {limits.NESTING} levels.", name)


def _reword(error: ValidationError, fields: dict[str, Any]) -> RequestError:
    """Each branch of a union has a complaint. The one that got furthest is the likeliest meant."""
    faults = error.errors(include_url=False)[:100]
    fault = max(
        (each for each in faults if each["loc"][0] == faults[0]["loc"][0]),
        key=lambda each: (
            len(_path(fields, each["loc"])),
            each["type"] == "unsupported",
            not each["type"].endswith("_type"),
        ),
    )
    param, last = str(fault["loc"][0])[:80], str(fault["loc"][-1])[:80]
    where = "".join(_path(fields, fault["loc"])).lstrip(".")
    if fault["type"] == "missing":
        where = "".join(_path(fields, fault["loc"][:-1])).lstrip(".")  # the field may be null
        return RequestError(f"{where or 'the request'} needs the field {last}.", param)
    if fault["type"] == "extra_forbidden":
        fix = "Use structured_outputs." if param.startswith("guided_") else "Leave it out."
        return RequestError(f"Octavo does not support the field {where}. {fix}", param)
    if fault["type"] == "unsupported":
        return RequestError(
            f"Octavo does not support {fault['msg']} at {where}. Leave it out.", param
        )
    problem = fault["msg"][0].lower() + fault["msg"][1:]
    return RequestError(f"{where} cannot be {shown(fault['input'])}: {problem}.", param)


def _path(value: Any, location: tuple[int | str, ...]) -> list[str]:
    """The steps of a location that lead through the request. Others name a union's branch."""
    steps = []
    for step in location:
        if isinstance(value, list) and isinstance(step, int):
            steps.append(f"[{step}]")
        elif isinstance(value, dict) and step in value:
            steps.append(f".{str(step)[:80]}")
        else:
            continue
        value = value[step]
    return steps
