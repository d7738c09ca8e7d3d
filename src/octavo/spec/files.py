"""Reads users' text files, the same however an editor saved them, and writes results."""

import codecs
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from octavo.spec.errors import OctavoError, first_line


def read_text(path: str | Path) -> str:
    """The text of a UTF-8 or UTF-16 file, with no byte-order mark and with Unix line ends."""
    try:
        data = Path(path).expanduser().read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise OctavoError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | Path, kind: type = dict) -> Any:
    """The JSON value in a file, which must be of the given kind."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise OctavoError(
            f"{path} is not valid JSON ({error.msg}, line {error.lineno}). "
            "Fix it or download it again."
        ) from None
    if not isinstance(value, kind):
        raise OctavoError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}.")
    return value


def read_template(given: str) -> str:
    """A chat template itself, a Jinja file, or a JSON file with `chat_template`."""
    if "{{" in given or "{%" in given:
        return given
    json_file = given.lower().endswith(".json")
    template = read_json(given).get("chat_template") if json_file else read_text(given)
    if not isinstance(template, str) or "{" not in template:
        raise OctavoError(f"{given} holds no chat template. Pass a Jinja file.")
    return template


class Setting(NamedTuple):
    key: str
    value: Any  # as YAML reads it, for which 0123 is 83 and 3.10 is 3.1
    typed: Any  # the same, with a lone word or a list's words, but for nulls, as they were typed


def read_yaml(path: str | Path) -> list[Setting]:
    """The lines of a YAML mapping, with any repeats."""
    import yaml

    class Loader(yaml.SafeLoader):
        """No option takes a date, so a word that looks like one is text."""

    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)

    def typed(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [None if value(each) is None else typed(each) for each in node.value]
        return node.value if isinstance(node, yaml.ScalarNode) else value(node)

    def value(node: yaml.Node) -> Any:
        return loader.construct_object(node, deep=True)

    try:
        loader = Loader(read_text(path))
        root = loader.get_single_node()
        if isinstance(root, yaml.MappingNode | None):
            pairs = root.value if root else []
            return [Setting(str(typed(key)), value(node), typed(node)) for key, node in pairs]
    except OctavoError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise OctavoError(f"{path}{where} is not valid YAML: {problem}.") from None
    raise OctavoError(f"{path} must hold lines of the form `flag: value`.")


def write_json(path: str | Path, value: Any) -> None:
    write_file(path, (json.dumps(value, indent=2) + "\n").encode(), atomic=False)


def write_file(path: str | Path, data: bytes, atomic: bool = True) -> None:
    try:
        target = Path(path)
        if atomic and (target.is_file() or not target.exists()):  # unlike /dev/stdout
            replace_file(target.resolve(), data)  # a link stays a link
        else:
            target.write_bytes(data)
    except OSError as error:
        raise OctavoError(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def replace_file(path: Path, data: bytes, temporary: str = "") -> None:
    """A reader finds the old file or the new one, whenever the writer fails. It raises `OSError`.

    A file's only writer may name the `temporary` one, and so reuse what a killed run has left.
    """
    new = path.with_name(temporary or f".octavo-{os.urandom(16).hex()}")
    try:
        with new.open("wb") as file:
            with suppress(OSError):  # there is no old file, or the file system has no modes
                new.chmod(path.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
