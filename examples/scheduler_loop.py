"""A continuous-batching loop over a kvtier cache, with a toy in place of the model."""

import tempfile

import torch

from kvtier.runtime import Cache, CacheConfig, KVSpec, Lease

SPEC = KVSpec.mha(layers=4, heads=2, head_dim=16, dtype=torch.float32)
NEW_TOKENS = 8
DOCUMENT = list(range(256))


def forward(cache: Cache, tokens: list[int], start: int, pages: list[int]) -> int:
    """Write the KV of `tokens[start:]`, read that of all tokens, and return the next token."""
    positions = torch.arange(len(tokens))
    page, slot = torch.tensor(pages)[positions // cache.page_size], positions % cache.page_size
    total = 0
    for keys, values in cache.layers:  # each is [pages, heads, page_size, head_dim]
        for part in keys, values:
            part[page[start:], :, slot[start:]] = torch.tensor(tokens[start:]).float()[:, None, None]
            total += int(part[page, 0, slot, 0].sum())
    assert total == 2 * len(cache.layers) * sum(tokens), "the cache served a wrong page"
    return total % 1000


def serve(cache: Cache, prompts: list[list[int]], forward=forward) -> None:
    asking, prompt_of, running, refused = cache.wait_set(), {}, [], []

    def ask(lease: Lease) -> None:
        lease.admit(len(prompt_of[lease]) + NEW_TOKENS)
        asking.add(lease)

    for prompt in prompts:
        lease = cache.open(prompt)  # reading from storage starts now, and no device page is held yet
        prompt_of[lease] = prompt
        ask(lease)
    while asking or running:
        if asking.ready or not running:  # it sleeps only when there is nothing to compute
            for lease in asking.wait():
                if lease.refused:  # the pool is full, and the lease holds nothing
                    refused.append(lease)
                else:
                    print(f"{len(prompt_of[lease])} tokens, reused: {lease.cached_tokens_by_tier}")
                    running.append((prompt_of.pop(lease), lease, lease.cached_tokens, NEW_TOKENS))
        batch, running = running, []
        sampled = [
            forward(cache, tokens, computed, list(lease.pages)) for tokens, lease, computed, _ in batch
        ]
        with cache.batch():  # one message, if the cache is in another process
            for (tokens, lease, _, left), token in zip(batch, sampled, strict=True):
                lease.commit(tokens)  # on a GPU, pass after=an event recorded behind the step
                if left > 1:
                    running.append(([*tokens, token], lease, len(tokens), left - 1))
                else:
                    lease.close()
            if len(running) < len(batch) or not (running or asking):  # there may be room now
                while refused:
                    ask(refused.pop(0))


def demonstrate(cache: Cache, forward=forward) -> None:
    serve(cache, [[*DOCUMENT, 1]], forward)
    serve(cache, [[*DOCUMENT, question] for question in range(2, 8)], forward)
    cache.drain()
    cache.flush()  # as after a restart: only storage is left
    serve(cache, [[*DOCUMENT, 9]], forward)


def config(store: str) -> CacheConfig:
    options = {"path": store}
    return CacheConfig(device="cpu", max_total_tokens=512, hicache_storage_backend_extra_config=options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store, Cache(SPEC, config(store), model_id="toy@1") as cache:
        demonstrate(cache)
