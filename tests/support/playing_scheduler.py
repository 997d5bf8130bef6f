"""`kvtier serve`, whose tiny model plays an agent: it asks for the weather in three cities, and then answers.

Only the choice of each token is scripted. The forward passes, the log-probs and the cache are real.
"""

import sys

from kvtier.actors.cli import serve as command

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[1:], command.MODULES | {"scheduler": "support.playing_scheduler"}))

from kvtier.actors.scheduler.actor import run  # noqa: F401
from kvtier.actors.scheduler.request import Request
from support.fake_tokenizer import FakeTokenizer

CALL = '<think>Next.</think><tool_call>{"name": "weather", "arguments": {"city": "%s"}}</tool_call><|end|>'
LINES = [*(CALL % city for city in ("Oslo", "Lima", "Kobe")), "<think>Done.</think>Rain everywhere.<|end|>"]

begin = Request.__init__


def play(self, peer, generate, guide=None):
    begin(self, peer, generate, guide)
    prompt, process = FakeTokenizer().decode(self.tokens, False), self._logits_processor
    line = FakeTokenizer().encode(LINES[min(prompt.count("<|start|>tool\n"), len(LINES) - 1)])

    def say(logits):
        logits[line[min(self.output_tokens, len(line) - 1)]] += 1e4
        if process:
            process(logits)

    if "weather" in prompt:
        self._logits_processor = say


Request.__init__ = play
