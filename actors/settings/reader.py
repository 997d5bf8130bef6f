"""Reads settings from flags, `KVTIER_*` variables and a config file, in that order of precedence.

No message quotes a value, since any of them may be a secret given under the wrong name.
"""

from __future__ import annotations

import argparse
import difflib
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ByteSize, ValidationError
from pydantic.fields import FieldInfo

from kvtier.actors.settings.files import read_file, safe_name
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.sglang import NEUTRAL, SPELLINGS, UNNEEDED, UNSUPPORTED, look_up
from kvtier.backends.registry import backend_names
from kvtier.runtime.config import CacheConfig, StorageTuning

Model = TypeVar("Model", bound=BaseModel)
Given = dict[str, tuple[Any, str]]
"""For each setting, its value and how the user named it."""

ALIASES = {
    "model": "model_path",
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "pp": "pp_size",
    "pipeline_parallel_size": "pp_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "disable_decode_cuda_graph": "disable_cuda_graph",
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
_SWITCH = re.compile("^(enable|disable)_")


class SettingsError(ValueError):
    """A setting is unknown or invalid. The message is one line."""


def read_settings(
    kind: type[Model],
    argv: Sequence[str],
    parser: argparse.ArgumentParser,
    only: Collection[str] | None = None,
) -> tuple[Model, argparse.Namespace]:
    """Return the settings, and the arguments that `parser` already defined. Bad input exits with status 2.

    `only` limits the fields that are offered. Variables and files may also hold the other settings
    of a server, so that one file serves every command.
    """
    fields = {name: field for name, field in kind.model_fields.items() if only is None or name in only}
    known = {*kind.model_fields, *Settings.model_fields}
    try:
        flags, arguments = _from_flags(fields, known, argv, parser)
        given = _from_environment(known, arguments.config) | flags
        _check_sglang_settings(given, known)
        settings = _validate(kind, {name: given[name] for name in fields if name in given})
        return (_with_sglang_variables(settings) if _EXTRA in fields else settings), arguments
    except (SettingsError, argparse.ArgumentError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")


def read_plug_in_settings(
    explicit: Mapping[str, Any], ignored: Collection[str] = (), defaults: Mapping[str, Any] | None = None
) -> CacheConfig:
    """Return the settings of a plug-in's cache, in which `explicit` ones take the place of flags.

    Variables and the file may also hold a server's settings, and `ignored` ones that the engine chooses
    itself. Both are skipped. Bad input raises ValueError.
    """
    wanted = CacheConfig.model_fields.keys() - {*ignored, *explicit}
    found = _from_environment(Settings.model_fields)
    ambient = _validate(CacheConfig, {name: entry for name, entry in found.items() if name in wanted})
    values = {name: getattr(ambient, name) for name in ambient.model_fields_set}
    if "hicache_size" in values:
        values["hicache_size"] = ByteSize(ambient.hicache_size)  # a bare number would be read as GB
    return CacheConfig(**{**(defaults or {}), **values, **explicit})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(name: str) -> list[str]:
    """Return a setting's flag and its aliases."""
    return [flag(name), *(flag(alias) for alias, target in ALIASES.items() if target == name)]


def allowed_values(name: str, field: FieldInfo) -> str:
    """Describe the values that a setting takes, for --help and for errors."""
    if get_origin(field.annotation) is Literal:
        return ", ".join(get_args(field.annotation))
    if name == "hicache_storage_backend":
        return ", ".join(dict.fromkeys(["file", "none", *backend_names()]))
    if field.annotation == list[str]:
        return "a list"
    if name in ("hicache_size", "encoder_cache_size"):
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


def _name_of(spelled: str) -> str:
    name = spelled.strip().removeprefix("--").replace("-", "_").lower()
    return ALIASES.get(name, name)


def _is_sglangs(name: str, known: Collection[str]) -> bool:
    """Whether this names one of SGLang's settings that kvtier does not have."""
    listed = name not in known and (look_up(UNNEEDED, name) or look_up(UNSUPPORTED, name))
    return bool(listed) and re.fullmatch(r"[\w*]{1,80}", name) is not None


def _check_sglang_settings(given: Given, known: Collection[str]) -> None:
    """Refuse SGLang's settings that kvtier cannot honour, and print a notice for the harmless ones."""
    notices = []
    for name, (value, spelled) in given.items():
        if name in known:
            continue
        text = str(value).strip().lower()
        idle = text in ("false", "none", look_up(NEUTRAL, name))
        same_folder = name == "tokenizer_path" and value == given.get("model_path", [None])[0]
        reason = look_up(UNNEEDED, name) or ((idle or same_folder) and "this value asks for nothing")
        if not reason:
            raise SettingsError(f"{spelled} is SGLang's, and kvtier lacks it: {look_up(UNSUPPORTED, name)}")
        notices.append(f"{spelled} is not needed: {reason}")
    for notice in notices:
        _notice(notice)


def _unknown(spelled: str, name: str, offered: dict[str, str], place: str = "") -> SettingsError:
    """Make the error for an unknown setting. `offered` maps names to spellings, to suggest one for a typo."""
    name = safe_name(name)
    switch = _SWITCH.findall(name)
    alike = {_SWITCH.sub("", each): each for each in offered if _SWITCH.findall(each) == switch}
    close = difflib.get_close_matches(_SWITCH.sub("", name), alike, 1, 0.75 if len(name) < 6 else 0.85)
    advice = f"did you mean {offered[alike[close[0]]]}?" if close else "--help lists the settings"
    if name in StorageTuning.model_fields:
        advice = f"it is an option of the store, and goes in {flag(_EXTRA)}"
    return SettingsError(f"unknown setting {safe_name(spelled)!r}{place}; {advice}")


def _from_flags(
    fields: dict[str, FieldInfo], known: Collection[str], argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[Given, argparse.Namespace]:
    """Add a flag to `parser` for each field, and parse `argv`. SGLang's own flags are taken out first."""
    parser.allow_abbrev = parser.exit_on_error = False
    group = parser.add_argument_group("settings", "Each can also be given as KVTIER_<NAME>, or in the file.")
    group.add_argument("--config", metavar="FILE", help="A TOML, YAML or JSON file of settings.")
    switches = {name for name, field in fields.items() if field.annotation is bool}
    for name, field in fields.items():
        text = field.description or ""
        shape: dict[str, Any] = {"action": "store_true"}
        if name not in switches:
            shape = {"metavar": "VALUE"}
            if field.annotation == list[str]:
                shape |= {"nargs": "+", "action": "extend"}
            has_default = field.default not in (None, {}, []) and not field.is_required()
            default = f"; default: {field.default}" if has_default else ""
            text += f" [{allowed_values(name, field)}{default}]"
        group.add_argument(*flags_of(name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **shape)

    given: Given = {}
    rest, words = [], list(argv)
    while words:
        spelled, equals, value = (word := words.pop(0)).partition("=")
        name = _name_of(spelled) if word.startswith("--") else ""
        if equals and name in switches:  # `--switch=false` overrides a file, but argparse would refuse it
            given[name] = value, spelled
        elif _is_sglangs(name, known):
            while not (equals or _SWITCH.match(name)) and words and not words[0].startswith("--"):
                value += words.pop(0)
            given[name] = value, spelled
        else:
            rest.append(word)
    arguments, unknown = parser.parse_known_intermixed_args(rest)
    for word in unknown:
        if word.startswith("--"):
            if (name := _name_of(safe_name(word))) in known and name not in fields:
                raise SettingsError(f"{flag(name)} is not a setting of this command; --help lists them")
            raise _unknown(word, name, {each: flag(each) for each in [*fields, "config"]})
    if unknown:
        raise SettingsError(f"argument {list(argv).index(unknown[0]) + 1} belongs to no flag; see --help")
    parsed = {name: (vars(arguments).pop(name), flag(name)) for name in fields if name in arguments}
    return given | parsed, arguments


def _from_environment(known: Collection[str], config_file: str | None = None) -> Given:
    """Read the config file, if there is one, and then the variables, which override it."""
    path = config_file or os.environ.get("KVTIER_CONFIG")
    given = _from_file(Path(path), known) if path else {}
    for variable, value in sorted(os.environ.items()):
        if not variable.startswith("KVTIER_") or not value or _SERVICE_LINK.match(f"{variable}={value}"):
            continue
        name = _name_of(variable.removeprefix("KVTIER_"))
        if name in known or _is_sglangs(name, known):
            given[name] = value, variable
        elif name != "config":
            offered = {each: f"KVTIER_{each.upper()}" for each in known}
            raise _unknown(variable, name, offered, " in the environment")
    return given


def _from_file(path: Path, known: Collection[str]) -> Given:
    try:
        values = read_file(path)
    except ValueError as error:
        raise SettingsError(f"--config {path}: {error}") from None
    given: Given = {}
    for key, value in values.items():
        name = _name_of(str(key))
        if name not in known and not _is_sglangs(name, known):
            raise _unknown(str(key), name, {each: each for each in known}, f" in {path}")
        if name in given:
            raise SettingsError(f"{path} gives {name} twice")
        if name == _EXTRA and isinstance(value, dict):
            value = {option: each for option, each in value.items() if each is not None}
        given[name] = value, f"{name} in {path}"
    return {name: entry for name, entry in given.items() if entry[0] is not None}


def _validate(kind: type[Model], given: Given) -> Model:
    """Build the settings, or raise an error that names the bad one as the user spelled it."""

    def invalid(name: str, reason: str) -> SettingsError:
        field, spelled = kind.model_fields[name], given[name][1] if name in given else flag(name)
        if get_origin(field.annotation) is not Literal and not reason.startswith("expected"):
            reason += f" (allowed: {allowed_values(name, field)})"
        return SettingsError(f"{spelled}: {reason}")

    values = {}
    for name, (value, _) in given.items():
        annotation = kind.model_fields[name].annotation
        value = SPELLINGS.get(name, {}).get(str(value).strip().lower(), value)
        if get_origin(annotation) is Literal:
            value = str(value).strip().lower()
        elif isinstance(value, bool) and annotation is not bool:  # pydantic would take it for 0 or 1
            raise invalid(name, "it is not a switch")
        elif re.search("[\ud800-\udfff]", " ".join(map(str, value if isinstance(value, list) else [value]))):
            raise invalid(name, "expected UTF-8 text")  # no message could carry it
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
    """Fill in the `file` store's options from SGLang's variables, and name those that have no effect."""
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
