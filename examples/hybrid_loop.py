"""A loop for a model with recurrent state, with a toy in its place: the state is the sum of the tokens."""

import tempfile

import torch

from kvtier.runtime import Cache, CacheConfig, KVSpec, Lease, StateSpec

SPEC = KVSpec.hybrid([KVSpec.mha(1, 2, 16, "float32")], [StateSpec("sum", (2, 64, 64), "float32")])
NEW_TOKENS = 70
DOCUMENT = list(range(200))


def forward(cache: Cache, lease: Lease, tokens: list[int], start: int, state: torch.Tensor) -> int:
    """Compute `tokens[start:]`, which changes the state, and return the next token."""
    positions = torch.arange(len(tokens))
    page, slot = torch.tensor(lease.pages)[positions // cache.page_size], positions % cache.page_size
    for part in cache.layers[0]:
        part[page[start:], :, slot[start:]] = torch.tensor(tokens[start:]).float()[:, None, None]
    state += sum(tokens[start:])
    assert cache.layers[0][0][page, 0, slot, 0].sum() == state[0, 0, 0] == sum(tokens), "a wrong hit"
    return sum(tokens) % 1000


def serve(cache: Cache, prompt: list[int]) -> list[int]:
    """Returns the prompt and its answer."""
    total = len(prompt) + NEW_TOKENS
    with cache.open(prompt) as lease:
        lease.admit(total)
        lease.wait()
        print(f"{len(prompt)} tokens, reused: {lease.cached_tokens_by_tier}")
        done, state = lease.cached_tokens, torch.zeros(SPEC.states[0].shape)
        if done:
            (state,) = cache.read_state(lease.checkpoint_pages, done)

        for end in sorted({*lease.checkpoint_positions, len(prompt)}):  # a chunk ends at each
            token, done = forward(cache, lease, prompt[:end], done, state), end
            lease.commit(prompt[:end])
            if end in lease.checkpoint_positions:
                cache.write_state(lease.state_pages, end, [state])
                lease.commit_checkpoint(end)
                lease.reserve(total)  # for new state pages
                lease.wait()

        tokens, boundary = list(prompt), 0
        while len(tokens) < total:
            tokens.append(token)
            token = forward(cache, lease, tokens, len(tokens) - 1, state)
            if len(tokens) % cache.page_size == 0:  # only the last of these is kept
                cache.write_state(lease.state_pages, boundary := len(tokens), [state])
        lease.commit(tokens)
        if boundary:
            lease.commit_checkpoint(boundary)
    return tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        options = {"path": store}
        config = CacheConfig(
            device="cpu", max_total_tokens=4096, hicache_storage_backend_extra_config=options
        )
        with Cache(SPEC, config, model_id="toy@1") as cache:
            chat = serve(cache, [*DOCUMENT, 1])
            chat = serve(cache, [*chat, 2])
            cache.drain()
            cache.flush()  # as after a restart: only storage is left
            serve(cache, [*chat, 3])
