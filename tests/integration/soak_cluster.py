"""Runs the real cluster under traffic while its actors are killed and its store is damaged.

It fails on a wrong output, a hit on another tenant's page, a hung request, anything held at the end, or
memory that grows. A restart would hide a leak, so the last third has damage but no kills: actors warm up in
its first half, and must not grow in its second. A run of under five minutes only prints their memory.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from kvtier.actors.supervisor.cluster import STABLE_S
from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers

CLIENTS = 4
TENANTS = {"alice": {"memory_share": 2}, "bob": {"storage_capacity": "1MiB"}, "carol": {"ttl_s": 20}}
MEMORY_VERDICT_S = 300
MAX_GROWTH_BYTES = 16 << 20
MAX_MORE_FILES = 40  # the store opens its files as it needs them, and clients come and go


def cases(folder, seed):
    """Prompts that share prefixes, with their replies from a server that reuses nothing."""
    pick = random.Random(seed)
    found = []
    with Cluster(folder, disable_radix_cache=True, hicache_storage_backend="none") as plain:
        for number in range(80):
            tokens = prompt(pick.randrange(400), number % 20) + prompt(pick.randrange(1, 60), f"end{number}")
            reply = plain.generate(tokens, 8, top_logprobs_num=2)
            # Rounding may break a near tie either way in another batch.
            if all(best[0] - second[0] > 0.01 for best, second in reply["meta_info"]["output_top_logprobs"]):
                found.append((tokens, reply))
    return found


def as_tenant(cluster, tenant, body, **options):
    return cluster.post("/generate", body, headers={"Authorization": f"Bearer key-{tenant}"}, **options)


def is_apart(cluster, tokens, pick):
    """Outputs cannot show whose page was used. But under a new salt, no tenant's first request may hit.

    False if a scheduler was replaced meanwhile, since a request that has moved may find its own pages.
    """
    body = {"input_ids": tokens, "cache_salt": str(pick.random()), "sampling_params": {"max_new_tokens": 1}}
    before = cluster.pids("scheduler")
    replies = [as_tenant(cluster, tenant, body) for tenant in pick.sample(sorted(TENANTS), len(TENANTS))]
    if not any(reply.is_success and reply.json()["meta_info"]["cached_tokens"] for reply in replies):
        return True
    time.sleep(1)
    assert cluster.pids("scheduler") != before, "a tenant hit another's page"
    return False


def send_requests(cluster, known, pick, done):
    counts = collections.Counter()
    while not done.is_set():
        tokens, expected = pick.choice(known)
        sampling = {"max_new_tokens": 8, "temperature": 0}
        logprobs = pick.random() < 0.5  # the others take the decode fast path, as ordinary traffic does
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": logprobs}
        impatient = pick.random() < 0.05
        try:
            if pick.random() < 0.1:
                counts["tenants kept apart"] += is_apart(cluster, tokens, pick)
            reply = as_tenant(cluster, pick.choice(sorted(TENANTS)), body, timeout=0.01 if impatient else 30)
        except httpx.TimeoutException:
            assert impatient, "a request hung"
            counts["hung up"] += 1
        except httpx.TransportError:
            counts["connection lost"] += 1
        else:
            assert reply.status_code in (200, 503), reply.text
            counts[f"status {reply.status_code}"] += 1
            if reply.is_success:
                assert reply.json()["output_ids"] == expected["output_ids"], "a wrong output"
                if logprobs:
                    assert_same_output(reply.json(), expected)
                counts["with log-probs" if logprobs else "without log-probs"] += 1
                counts.update(dict(zip(("device", "host", "storage"), tiers(reply.json()), strict=True)))
            else:
                time.sleep(0.05)
    return counts


def kill_an_actor(cluster, pick, kills):
    """With replicas, every fourth victim is the machine's controller that they share, from the first on."""
    shared = [role for role in ("router", "machine") if cluster.pids(role)]
    role = (
        "machine"
        if "machine" in shared and not kills % 4
        else pick.choice(["tokenizer", "scheduler", "controller", *shared])
    )
    pid, number = pick.choice(cluster.pids(role)), pick.choice([signal.SIGKILL] * 3 + [signal.SIGSTOP])
    os.kill(pid, number)
    cluster.wait_replaced(role, pid)
    return f"{number.name} to a {role}"


def damage_the_store(cluster, pick):
    kinds = {"overwrite bytes": 10, "cut short": 3, "delete a file": 2, "delete the store": 0.5, "flush": 2}
    kinds["clear a tenant"] = 1
    (kind,) = pick.choices(list(kinds), list(kinds.values()))
    if kind == "clear a tenant":
        cluster.request("DELETE", f"/tenants/{pick.choice(sorted(TENANTS))}/cache")
        return kind
    with contextlib.suppress(OSError):
        # SQLite maps its -shm file, and cutting a mapped file short is a kill by SIGBUS.
        files = sorted(
            path for path in cluster.store.rglob("*") if path.is_file() and path.name[-4:] != "-shm"
        )
        if kind == "flush" or not files:
            cluster.post("/flush_cache")
            return "flush"
        path = pick.choice(files)
        size = path.stat().st_size
        if kind == "overwrite bytes":
            with open(path, "r+b") as file:
                for _ in range(8):
                    os.pwrite(file.fileno(), pick.randbytes(4), pick.randrange(size + 1))
        elif kind == "cut short":
            os.truncate(path, pick.randrange(size + 1))
        elif kind == "delete a file":
            path.unlink()
        else:
            shutil.rmtree(cluster.store, ignore_errors=True)
            time.sleep(pick.uniform(0, 3))
            cluster.store.mkdir(exist_ok=True)  # a mount comes back
    return kind


def footprint(cluster):
    """The memory that each process does not share, and its open files."""
    processes = [psutil.Process(cluster.process.pid), *cluster.descendants()]
    return {p.pid: (p.name(), p.memory_info().rss - p.memory_info().shared, p.num_fds()) for p in processes}


def torment(cluster, seconds, pick, clients):
    """Returns what was done, and each footprint: at the start, or an actor's peak as it warmed up."""
    faults, settled = collections.Counter(), footprint(cluster)
    began, next_kill, kills = time.monotonic(), 0, 0
    while (elapsed := time.monotonic() - began) < seconds and not any(each.done() for each in clients):
        assert cluster.process.poll() is None, "the cluster ended"
        if next_kill <= elapsed < seconds * 2 / 3:
            faults[kill_an_actor(cluster, pick, kills)] += 1
            kills += 1  # rows of four, since a long row rightly ends the cluster
            next_kill = time.monotonic() - began + (pick.uniform(0, 3) if kills % 4 else STABLE_S + 1)
        elif seconds * 2 / 3 <= elapsed < seconds * 5 / 6:
            for pid, now in footprint(cluster).items():
                if now[0].startswith("kv-"):
                    settled[pid] = tuple(map(max, now, settled.get(pid, now)))
        faults[damage_the_store(cluster, pick)] += 1
        time.sleep(pick.uniform(0, 2))
    return faults, settled


def soak(folder, seconds, seed, **settings):
    known, done = cases(folder, seed), threading.Event()
    keyed = {name: limits | {"api_keys": [f"key-{name}"]} for name, limits in TENANTS.items()}
    (file := Path(folder, "tenants.json")).write_text(json.dumps({"tenants": keyed}))
    settings |= {"tenants_config": file, "admin_api_key": "admin"}
    cluster = Cluster(folder, store={"capacity": "6MiB"}, hicache_ratio=1, **settings)
    cluster.headers["Authorization"] = "Bearer admin"
    with cluster, ThreadPoolExecutor(CLIENTS) as pool:
        picks = [random.Random(f"{seed}/{client}") for client in range(CLIENTS)]
        clients = [pool.submit(send_requests, cluster, known, pick, done) for pick in picks]
        try:
            faults, settled = torment(cluster, seconds, random.Random(seed), clients)
        finally:
            done.set()
        counts = sum((client.result() for client in clients), collections.Counter())
        print("faults:", dict(sorted(faults.items())))
        print("replies and reused tokens:", dict(sorted(counts.items())))
        assert counts["device"] and counts["host"] and counts["storage"], "a tier was never used"
        assert counts["with log-probs"] and counts["without log-probs"], "a decode path was never taken"
        eventually(lambda: cluster.stats().get("controller", {"attached": True})["attached"])
        cluster.assert_idle()
        for pid, (name, size, files) in footprint(cluster).items():
            _, old_size, old_files = settled.get(pid, (name, size, files))
            growth, more_files = size - old_size, files - old_files
            print(
                f"{name:<16}{size / 2**20:7.1f} MiB ({growth / 2**20:+.1f}), {files} files ({more_files:+})"
            )
            if seconds >= MEMORY_VERDICT_S:
                assert pid in settled, f"{name} was restarted though nothing killed it"
                assert growth <= MAX_GROWTH_BYTES and more_files <= MAX_MORE_FILES, f"{name} leaks"

        def store_serves_again():
            tokens = prompt(100, time.monotonic())
            cluster.generate(tokens)
            cluster.post("/cache/drain")
            cluster.flush()
            return tiers(cluster.generate(tokens)) == (0, 0, 96)

        eventually(store_serves_again)
        assert cluster.stop() == 0
        crashes = cluster.log.count("; restarting")
        assert crashes == sum(n for fault, n in faults.items() if "SIG" in fault), (
            "an actor crashed by itself"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tp-size", type=int, default=2)
    parser.add_argument("--dp-size", type=int, default=2)
    parser.add_argument("--pp-size", type=int, default=1)
    parser.add_argument("--tokenizer-worker-num", type=int, default=2)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    with tempfile.TemporaryDirectory() as folder:
        soak(folder, **vars(arguments))
    memory = "flat memory" if arguments.seconds >= MEMORY_VERDICT_S else "memory not judged"
    print(f"no wrong output or tenant, no hung request, nothing held, {memory}")
