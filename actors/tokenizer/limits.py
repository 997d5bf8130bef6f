"""The limits on a request, which docs/http.md lists."""

HEAD_BYTES = 64 << 10
BODY_BYTES = 64 << 10
PROMPT_BODY_BYTES = 16 << 20
IMAGE_BODY_BYTES = 64 << 20
"""The limit in place of `PROMPT_BODY_BYTES` if the model takes images."""
BODY_TIMEOUT_S = 60
UNREAD_TIMEOUT_S = 60
SILENCE_S = 75
"""How long an idle connection stays open. Clients and proxies close sooner, so none reuses a closing one."""
PIPELINED_BYTES = 1 << 20
STREAM_BEAT_S = 5
"""The interval of keep-alives. A stream is never silent for twice as long."""

OPEN_BODIES_BYTES = 256 << 20
"""The bodies of all requests with prompts that one worker has open."""
REQUEST_OVERHEAD_BYTES = 32 << 10
"""What an open request counts for beside its body, so that small ones are bounded too."""
SMALL_BODY_BYTES = 8 << 10
PARSED_BODIES = 4
"""How many larger bodies are parsed at once, since one then takes many times its size."""
OPEN_CALLS = 1024

BATCH = 256
BATCH_TOKENS = 4 << 20
BATCH_LOGPROBS = 4 << 20
"""With `BATCH_TOKENS`, this keeps every message well below the transport's largest frame."""
TOP_LOGPROBS = 128
LISTED_TOKEN_IDS = 1024
STOP_STRINGS = 64
STOP_CHARS = 256
NAME_CHARS = 1024
GRAMMAR_CHARS = 1 << 20
ITEM_REFERENCES = 16384
BREAKPOINTS = 16
SPELLED_TOKENS = 1 << 16
"""The control tokens that one chat's text may spell, since each is tokenized apart."""
COUNTED_TOKENS = 1 << 21
"""The most tokens of a text that is only tokenized."""
PIN_TTL_S = 86_400
SESSION_TTL_S = 7 * 86_400

IMAGES = 256
IMAGE_BYTES = 32 << 20
BATCH_IMAGE_BYTES = 128 << 20
IMAGE_PIXELS = 1 << 26
IMAGE_ASPECT = 200
FETCH_TIMEOUT_S = 20
