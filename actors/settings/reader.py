"""Reads settings from flags, `KVTIER_*` variables and a config file, in that order of precedence.

No message quotes a value, since any of them may be a secret given under the wrong name.
"""

from __future__ import annotations

import argparse
import difflib
import json
import os
import re
import sys
import tomllib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from kvtier.actors.settings.server import Settings
from kvtier.backends.registry import backend_names

Model = TypeVar("Model", bound=BaseModel)
Given = dict[str, tuple[Any, str]]
"""For each setting, its value and how the user named it."""

ALIASES = {"model": "model_path", "tp": "tp_size", "tensor_parallel_size": "tp_size"}
UNNEEDED = {
    "enable_hierarchical_cache": "the tiers are on by default",
    "enable_metrics": "/metrics is always served",
    "enable_cache_report": "replies always count their cached tokens",
    "hicache_mem_layout": "one layout serves every tier",
}
FILE_STORE_VARIABLES = {
    "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": "path",
    "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": "capacity",
}
_MOONCAKE_VARIABLE = "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"
_EXTRA = "hicache_storage_backend_extra_config"
# Kubernetes sets these, and `KVTIER_PORT=tcp://...`, in every pod beside a Service named kvtier.
_SERVICE_LINK = re.compile(
    r"KVTIER_(\w+_)?(SERVICE_(HOST|PORT)\w*=|PORT_\d+_(TCP|UDP)\w*=|PORT=(tcp|udp)://)"
)
_MAX_FILE_BYTES = 1 << 20
_UNSEEN = {"\xa0": "a no-break space", "\t": "a tab"}


class SettingsError(ValueError):
    """A setting is unknown or invalid. The message is one line."""


def read_settings(
    kind: type[Model],
    argv: Sequence[str],
    parser: argparse.ArgumentParser,
    only: Collection[str] | None = None,
) -> tuple[Model, argparse.Namespace]:
    """The settings, and the arguments that `parser` had already. Bad input exits with status 2.

    `only` limits the fields that are offered. Variables and files may also hold the other settings
    of a server, so that one file serves every command.
    """
    fields = {name: field for name, field in kind.model_fields.items() if only is None or name in only}
    known = {*kind.model_fields, *Settings.model_fields, *UNNEEDED}
    try:
        flags, arguments = _from_flags(fields, argv, parser)
        path = arguments.config or os.environ.get("KVTIER_CONFIG")
        given = (_from_file(Path(path), known) if path else {}) | _from_variables(known) | flags
        for name in UNNEEDED:
            if name in given:
                _notice(f"{given[name][1]} is not needed: {UNNEEDED[name]}")
        settings = _validate(kind, {name: given[name] for name in fields if name in given})
        return (_with_sglang_variables(settings) if _EXTRA in fields else settings), arguments
    except (SettingsError, argparse.ArgumentError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(name: str) -> list[str]:
    return [flag(name), *(flag(alias) for alias, target in ALIASES.items() if target == name)]


def allowed_values(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(get_args(field.annotation))
    if name == "hicache_storage_backend":
        return ", ".join(dict.fromkeys(["file", "none", *backend_names()]))
    if name == "hicache_size":
        return "a size, such as 512mb or 4GiB"
    if get_origin(field.annotation) is dict:
        return "a JSON object, or @FILE"
    kind = (get_args(field.annotation) or [field.annotation])[0]
    signs = {"Ge": ">=", "Gt": ">", "Le": "<=", "Lt": "<"}
    limits = [
        f" {signs[rule]} {getattr(limit, rule.lower())}"
        for limit in field.metadata
        if (rule := type(limit).__name__) in signs
    ]
    words: dict[Any, str] = {bool: "true, false", int: "an integer", float: "a number"}
    return words.get(kind, "text") + " and".join(limits)


def _notice(text: str) -> None:
    print(f"kvtier: {text}", file=sys.stderr)


def _unknown(spelled: str, known: Iterable[str], place: str = "") -> SettingsError:
    name = re.split(r"[^\w.-]", spelled)[0][:60]  # what follows a stray `=` or `:` is a value
    close = difflib.get_close_matches(name, sorted(known), 1)
    advice = f"did you mean {close[0]}?" if close else "--help lists the settings"
    return SettingsError(f"unknown setting {name!r}{place}; {advice}")


def _from_flags(
    fields: dict[str, FieldInfo], argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[Given, argparse.Namespace]:
    parser.allow_abbrev = parser.exit_on_error = False
    group = parser.add_argument_group("settings", "Each can also be given as KVTIER_<NAME>, or in the file.")
    group.add_argument("--config", metavar="FILE", help="A TOML, YAML or JSON file of settings.")
    switches = {flag(name): name for name, field in fields.items() if field.annotation is bool}
    for name, field in fields.items():
        text = field.description or ""
        shape: dict[str, Any] = {"action": "store_true"}
        if flag(name) not in switches:
            shape = {"metavar": "VALUE"}
            default = (
                "" if field.default in (None, {}) or field.is_required() else f"; default: {field.default}"
            )
            text += f" [{allowed_values(name, field)}{default}]"
        group.add_argument(*flags_of(name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **shape)
    for name in UNNEEDED:
        shape = {"action": "store_true"} if name.startswith("enable_") else {}
        group.add_argument(flag(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)

    # `--switch=false` overrides a file, but argparse lets a switch have no value.
    given: Given = {}
    rest = []
    for word in argv:
        spelled, equals, value = word.partition("=")
        if equals and spelled in switches:
            given[switches[spelled]] = value, spelled
        else:
            rest.append(word)
    arguments, unknown = parser.parse_known_args(rest)
    for word in unknown:
        if word.startswith("--"):
            raise _unknown(word, map(flag, [*fields, "config"]))
    if unknown:
        raise SettingsError(f"argument {list(argv).index(unknown[0]) + 1} belongs to no flag; see --help")
    for name in [*fields, *UNNEEDED]:
        if name in arguments:
            given[name] = vars(arguments).pop(name), flag(name)
    return given, arguments


def _from_variables(known: Collection[str]) -> Given:
    given: Given = {}
    for variable, value in sorted(os.environ.items()):
        if not variable.startswith("KVTIER_") or not value or _SERVICE_LINK.match(f"{variable}={value}"):
            continue
        name = variable.removeprefix("KVTIER_").lower()
        name = ALIASES.get(name, name)
        if name in known:
            given[name] = value, variable
        elif name != "config":
            raise _unknown(variable, (f"KVTIER_{name.upper()}" for name in known), " in the environment")
    return given


def _from_file(path: Path, known: Collection[str]) -> Given:
    given: Given = {}
    for key, value in _read_pairs(path):
        name = str(key).strip().removeprefix("--").replace("-", "_").lower()
        name = ALIASES.get(name, name)
        if name not in known:
            raise _unknown(str(key), known, f" in {path}")
        if name in given:
            raise SettingsError(f"{path} gives {name} twice")
        given[name] = value, f"{name} in {path}"
    return {name: entry for name, entry in given.items() if entry[0] is not None}


def _read_pairs(path: Path) -> list[tuple[Any, Any]]:
    readers = {".toml": _toml_pairs, ".yaml": _yaml_pairs, ".yml": _yaml_pairs, ".json": _json_pairs}
    if path.suffix.lower() not in readers:
        raise SettingsError(f"--config {path}: the name must end in {', '.join(readers)}")
    text = ""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        text = data.decode(json.detect_encoding(data))
        pairs = readers[path.suffix.lower()](text)
    except OSError as error:
        raise SettingsError(f"--config {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"--config {path}: it is not UTF-8 or UTF-16 text") from None
    except RecursionError:
        raise SettingsError(f"--config {path}: it is nested too deeply") from None
    except ValueError as error:
        unseen = [f"; it holds {name}" for char, name in _UNSEEN.items() if char in text]
        raise SettingsError(f"--config {path}: {error}{''.join(unseen)}") from None
    if pairs is None:
        raise SettingsError(f"--config {path}: it must map the names of settings to values")
    return pairs


def _toml_pairs(text: str) -> list[tuple[Any, Any]] | None:
    return list(tomllib.loads(re.sub(r"\r\n?", "\n", text)).items())


def _json_pairs(text: str) -> list[tuple[Any, Any]] | None:
    objects: list[list[tuple[Any, Any]]] = []

    def keep(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        objects.append(pairs)
        return dict(pairs)

    # The outermost object ends last, and its pairs still hold any repeated key.
    return objects[-1] if isinstance(json.loads(text, object_pairs_hook=keep), dict) else None


def _yaml_pairs(text: str) -> list[tuple[Any, Any]] | None:
    import yaml

    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            return [] if root is None else None
        pairs: list[tuple[Any, Any]] = loader.construct_pairs(root, deep=True)
        # YAML 1.1 reads `010` as 8 and `no` as false. Left as text, each is read as its flag would be.
        return [
            (key, node.value if isinstance(node, yaml.ScalarNode) and value is not None else value)
            for (key, value), (_, node) in zip(pairs, root.value, strict=True)
        ]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise ValueError(
            "not YAML" + (f" at line {mark.line + 1}, column {mark.column + 1}" if mark else "")
        ) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError):  # the last three from a tagged value
        raise ValueError("not YAML") from None


def _validate(kind: type[Model], given: Given) -> Model:
    def invalid(name: str, reason: str) -> SettingsError:
        allowed = allowed_values(name, kind.model_fields[name])
        spelled = given[name][1] if name in given else flag(name)
        said = get_origin(kind.model_fields[name].annotation) is Literal or reason.startswith("expected")
        return SettingsError(f"{spelled}: {reason}" + ("" if said else f" (allowed: {allowed})"))

    values = {}
    for name, (value, _) in given.items():
        annotation = kind.model_fields[name].annotation
        if get_origin(annotation) is Literal:
            value = str(value).strip().lower()
        elif isinstance(value, bool) and annotation is not bool:  # pydantic would take it for 0 or 1
            raise invalid(name, "it is not a switch")
        elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):  # no message could carry it
            raise invalid(name, "expected UTF-8 text")
        values[name] = value
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not first["loc"]:
            raise SettingsError(reason) from None
        name, *inner = map(str, first["loc"])
        raise invalid(name, ": ".join([*inner, reason])) from None


def _with_sglang_variables(settings: Model) -> Model:
    values = dict(settings)
    backend, extra = values["hicache_storage_backend"], dict(values[_EXTRA])
    for variable, value in sorted(os.environ.items()):
        if not variable.startswith("SGLANG_HICACHE_") or not value:
            continue
        option = FILE_STORE_VARIABLES.get(variable)
        if option and option not in extra and backend == "file":
            extra[option] = value
        elif (variable, backend) != (_MOONCAKE_VARIABLE, "mooncake"):  # that store reads it by itself
            _notice(f"{variable} has no effect; the store's options come from {flag(_EXTRA)}")
    return settings if extra == values[_EXTRA] else settings.model_copy(update={_EXTRA: extra})
