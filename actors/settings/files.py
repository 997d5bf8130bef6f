"""Reads a config file with its format's own loader. No message quotes a value."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_LARGE_BYTES = 1 << 16
"""A smaller YAML file is parsed in Python, whose errors name the character at fault."""
_QUOTED = re.compile(r""" ['"].*['"]""")


def read_file(path: Path, max_mib: int = 1) -> dict[Any, Any]:
    """Read a TOML, YAML or JSON file that holds a mapping, or raise a ValueError with the cause."""
    loaders = {".toml": _load_toml, ".yaml": _load_yaml, ".yml": _load_yaml, ".json": _load_json}
    if path.suffix.lower() not in loaders:
        raise ValueError(f"the name must end in {', '.join(loaders)}")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read((max_mib << 20) + 1)
        if len(data) > max_mib << 20:
            raise ValueError(f"it is larger than {max_mib} MiB")
        values = loaders[path.suffix.lower()](data)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save it in that encoding") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(values, dict):
        raise ValueError("it must map the names of settings to values")
    return values


def safe_name(spelled: str) -> str:
    """Cut a name where a stray `=` or `:` begins a value, which may be a secret, so that it can be quoted."""
    return re.split(r"[^\w.-]", spelled.strip())[0][:60]


def _refuse_repeats(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise _Repeated(f"it gives {safe_name(key)} twice")


class _Repeated(ValueError):
    """A key is given twice. JSON's and YAML's loaders would silently keep the last value."""


def _load_toml(data: bytes) -> Any:
    return tomllib.loads(data.decode("utf-8-sig"))


def _load_json(data: bytes) -> Any:
    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(data, object_pairs_hook=to_dict)


def _load_yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """YAML 1.1 reads `010` as 8 and `no` as false. Left as text, each is read as its flag would be."""

        def __init__(self, stream: bytes) -> None:
            super().__init__(stream)
            if yaml.__with_libyaml__ and len(stream) > _LARGE_BYTES:
                # libyaml is four times as fast. Its own composer would overflow the stack on deep nesting.
                parser = yaml.CBaseLoader(stream)
                for name in ("check_event", "peek_event", "get_event"):
                    setattr(self, name, getattr(parser, name))

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            _refuse_repeats(key.value for key, _ in node.value if isinstance(key.value, str))
            return node

    Loader.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in Loader.yaml_implicit_resolvers.items()
    }
    try:
        values = yaml.load(data, Loader)
    except _Repeated:
        raise
    except yaml.reader.ReaderError as error:
        raise ValueError(f"it is not UTF-8 text, at position {error.position}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = (error.problem or "").replace("'\\t'", "tab")
        raise ValueError(f"not YAML{place}: {_QUOTED.sub('', problem)}") from None
    except (ValueError, LookupError, AttributeError):
        raise ValueError("not YAML: a value does not fit its tag") from None
    return {} if values is None else values
