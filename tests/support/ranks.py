"""An engine on several ranks. The test is rank 0, and each other rank is a process."""

import contextlib
import os
import sys
import uuid

import torch.distributed as dist

from kvtier.runtime import Cache, CacheError
from kvtier.runtime.copy.copier import Copier
from support.engine import forward, processes, tiers_of


def _join(path, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", store=dist.FileStore(str(path), size), rank=rank, world_size=size)


def _follow(path, rank, size, spec, config, pipe):
    _join(path, rank, size)
    with (
        contextlib.suppress(CacheError, ValueError),
        Cache(spec, config, model_id="m", group=dist.group.WORLD) as cache,
    ):
        while step := pipe.recv():
            if step == "break the copies":
                Copier.to_host = lambda *_: 1 / 0
                pipe.send(None)
                continue
            try:
                pipe.send(step[0](cache, rank, *step[1:]) if callable(step[0]) else forward(cache, *step))
            except AssertionError as error:
                pipe.send(f"rank {rank}: {error}")


class Ranks:
    def __init__(self, folder, spec, config, tp_size, pp_size=1):
        size = tp_size * pp_size
        # When an old group is collected, its FileStore spins for ever on a file that another has reused.
        path = folder / f"group-{uuid.uuid4()}"
        self.followers, self._pipes = [], []
        for rank in range(1, size):
            ours, theirs = processes.Pipe()
            arguments = (path, rank, size, spec.shard(rank, tp_size, pp_size), config, theirs)
            self.followers.append(processes.Process(target=_follow, args=arguments))
            self.followers[-1].start()
            self._pipes.append(ours)
        self.cache = None
        _join(path, 0, size)
        try:
            self.cache = Cache(spec.shard(0, tp_size, pp_size), config, model_id="m", group=dist.group.WORLD)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        if self.cache:
            self.cache.close()
        for follower in self.followers:
            follower.join(30)
            follower.kill()
        dist.destroy_process_group()

    def finish(self, lease, tokens):
        """Runs an admitted request on every rank, each of which checks its shard."""
        with lease:
            lease.wait()
            step = (tokens, lease.cached_tokens, list(lease.pages))
            for pipe in self._pipes:
                pipe.send(step)
            forward(self.cache, *step)
            assert not any(errors := [pipe.recv() for pipe in self._pipes]), errors
            lease.commit(tokens)
            return tiers_of(lease)

    def everywhere(self, function, *arguments):
        """Calls it with each rank's cache and number."""
        for pipe in self._pipes:
            pipe.send((function, *arguments))
        function(self.cache, 0, *arguments)
        assert not any(errors := [pipe.recv() for pipe in self._pipes]), errors

    def break_the_last_ranks_copies(self):
        self._pipes[-1].send("break the copies")
        self._pipes[-1].recv()

    def serve(self, tokens, **options):
        lease = self.cache.open(tokens, **options)
        lease.admit(len(tokens))
        return self.finish(lease, tokens)
