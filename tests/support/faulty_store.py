"""The file store, with calls that a test can delay, hold, fail or spoil from any process."""

import json
import os
import random
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from kvtier.backends import Context
from kvtier.backends.file.store import FileStore


class Faults:
    """The test's side. `settings` make a cache use the store."""

    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.settings = {
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config": {
                "module_path": __name__,
                "class_name": "FaultyStore",
                "path": str(self.folder / "store"),
                "capacity": "64MiB",
                "prefetch_threshold": 0,
                **options,
            },
        }
        self.set()

    def set(self, *rules):
        """A rule has a `call` and an `action`, and may narrow them to a `rank`, a `page` or the `nth` call.

        `hold` lasts until the rule is gone. `jitter` sleeps a little, and `slow` for 1.5 s. `fail` raises.
        `miss` denies a page's last record. `flip` changes a byte of what was read.
        """
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "rules.new").write_text(json.dumps(rules))
        os.replace(self.folder / "rules.new", self.folder / "rules")

    def lose(self, page):
        """Removes the records at this place of each chain."""
        with closing(FileStore({"path": self.folder / "store"}, Context())) as store:
            store.verify(lambda key, _: (self.folder / f"page-{key.split('/')[3]}").read_text() != str(page))

    def is_holding(self):
        return (self.folder / "held").exists()


class FaultyStore(FileStore):
    batch_bytes = get_bytes = 1  # a page for each call

    def __init__(self, options, context):
        self._home, self._test_rank, self._calls = Path(options["path"]).parent, context.rank, Counter()
        self._obey("open", [])
        super().__init__(options, context)

    def _rules(self):
        return json.loads((self._home / "rules").read_text())

    def _obey(self, call, keys):
        """The keys that the rules single out, by action."""
        self._calls[call] += 1
        nth, chosen = self._calls[call], {}
        for rule in self._rules():
            if (rule["call"], rule.get("rank", self._test_rank), rule.get("nth", nth)) != (
                call,
                self._test_rank,
                nth,
            ):
                continue
            hit = [key for key in keys if "page" not in rule or self._position(key) == rule["page"]]
            if keys and not hit:
                continue
            chosen[rule["action"]] = hit[-1:]
            if rule["action"] == "fail":
                raise OSError(28, "No space left on device")
            if rule["action"] == "jitter":
                time.sleep(random.uniform(0, 0.01))
            if rule["action"] == "slow":
                time.sleep(1.5)
            if rule["action"] == "hold":
                (self._home / "held").touch()
                while rule in self._rules():
                    time.sleep(0.01)
        return chosen

    def _note(self, key):
        return self._home / f"page-{key.split('/')[3]}"

    def _position(self, key):
        return int(self._note(key).read_text() or -1) if self._note(key).exists() else None

    def exists(self, keys):
        missing = self._obey("exists", keys).get("miss", [])
        return [there and key not in missing for key, there in zip(keys, super().exists(keys), strict=True)]

    def get_each(self, keys, targets):
        chosen = self._obey("get", keys)
        found = list(super().get_each(keys, targets))
        for key in chosen.get("flip", []):
            targets[keys.index(key)][-1][0] ^= 1
        return [there and key not in chosen.get("miss", []) for key, there in zip(keys, found, strict=True)]

    def put(self, values, ancestors=()):
        for value in values:
            self._note(value.key).write_text(str(value.position))
        self._obey("put", [value.key for value in values])
        return super().put(values, ancestors)

    def clear(self, prefix):
        self._obey("clear", [])
        super().clear(prefix)
