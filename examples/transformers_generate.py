"""Run this twice: the second process takes the document's KV from the store.

python examples/transformers_generate.py [MODEL]
"""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtier.actors.engines.transformers import PrefixCache

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
document = " ".join(f"Locker {number} holds {number * 7 % 23} keys." for number in range(48))

cache = PrefixCache(model)
for question in ("Locker 3 holds", "Locker 40 holds"):
    inputs = tokenizer(f"{document}\n{question}", return_tensors="pt")
    began = time.perf_counter()
    output = cache.generate(**inputs, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    answer = tokenizer.decode(output[0, inputs.input_ids.shape[1] :])
    print(f"{question}{answer!r}: {time.perf_counter() - began:.2f} s, reused {cache.cached_tokens}")
