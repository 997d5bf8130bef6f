"""Random chat histories, as clients send them. Each text that must reach the model is a word of its own."""

import itertools
import json
import re

from kvtier.actors.tokenizer.http.openai_bodies import ChatFields

SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": [],
}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]


def words_in(value):
    return re.findall(r"word\d+x", value if isinstance(value, str) else json.dumps(value))


def chat_of(messages, tools=()):
    return ChatFields(messages=messages, tools=list(tools)).chat()


def requests(pick, odd=0.25, calls=True):
    """Yields the messages of each request of one conversation. `odd` is how often a step is unusual."""
    numbers = itertools.count()

    def is_odd():
        return pick.random() < odd

    def say(role, **more):
        return {"role": role, "content": "" if is_odd() and is_odd() else f"word{next(numbers)}x"} | more

    def call():
        word = f"word{next(numbers)}x"
        odd_ones = [f'{{"key": "{word}', f'["{word}"]', "", "null"]
        arguments = pick.choice(odd_ones) if is_odd() else json.dumps({"key": word})
        name = f"call_{next(numbers)}" if is_odd() else f"{next(numbers):09}"
        return {"id": name, "type": "function", "function": {"name": "look", "arguments": arguments}}

    def others():
        return [say(pick.choice(["system", "developer", "user"])) for _ in range(2) if is_odd()]

    history = [say("system")] * pick.randrange(2) + others()
    history += [say(pick.choice(["assistant", "tool"][: 1 + calls]))] * (is_odd() and is_odd())
    history += [] if history and is_odd() and is_odd() else [say("user")]
    late = []
    for _ in range(pick.randrange(1, 6)):
        yield list(history)
        thought = {"reasoning_content": "Hm."} if pick.random() < 0.3 else {}
        history += [say("assistant")] * (is_odd() and is_odd())
        if not calls or pick.random() < 0.4:
            history += [say("assistant", **thought), *others(), say("user"), *others()]
            continue
        made = [call() for _ in range(pick.choice([2, 3]) if is_odd() else 1)]
        history += [say("assistant", **thought, tool_calls=made) | ({} if is_odd() else {"content": None})]
        heard, late = late + [say("tool", tool_call_id=each["id"]) for each in made], []
        if is_odd() and is_odd():
            late = [heard.pop(pick.randrange(len(heard)))] * pick.randrange(2)
        if heard and is_odd() and is_odd():
            del heard[-1]["tool_call_id"]
        heard += others()
        if is_odd():
            pick.shuffle(heard)
        history += heard or [say("user")]
    yield history
