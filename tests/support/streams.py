"""A stream that a test keeps open while it does something to the server."""

import contextlib

import httpx

from support.sse import events


@contextlib.contextmanager
def streaming(cluster, input_ids, max_new_tokens):
    """Waits for a greedy stream's first event. Yields a function that reads the rest and returns the last."""
    sampling = {"max_new_tokens": max_new_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": input_ids, "sampling_params": sampling, "stream": True}
    with httpx.stream("POST", f"{cluster.url}/generate", json=body, timeout=60, trust_env=False) as response:
        stream = events(response)
        first = next(stream)
        yield lambda: [first, *stream][-1]
