"""Reads server-sent events."""

import json


def events(response):
    """The JSON events of an httpx response, which must end with `[DONE]`."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    pending, is_done = b"", False
    for chunk in response.iter_bytes():
        *whole, pending = (pending + chunk).split(b"\n\n")
        for event in whole:
            assert not is_done
            is_done = event == b"data: [DONE]"
            if not is_done and not event.startswith(b":"):
                yield json.loads(event.removeprefix(b"data: "))
    assert is_done
