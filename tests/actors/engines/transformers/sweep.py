"""Try the plug-in on a tiny random model of every causal architecture that transformers has, or of some.

It prints what docs/reference/transformers-models.md lists, and fails if any output is wrong.
"""

import sys
import tempfile
import traceback
import warnings
from collections import defaultdict

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.architectures import tiny
from support.prefix_cache import check_a_chat


def outcome(kind):
    try:
        model = tiny(kind)
    except Exception as error:
        print(f"  {error!r:.200}", file=sys.stderr)
        return "not tried: transformers does not run it at this size"
    try:
        with tempfile.TemporaryDirectory() as folder:
            spec = check_a_chat(model, folder)
    except Exception as error:
        if str(error).startswith("kvtier cannot cache"):
            return f"refused: {str(error).partition(': ')[2].partition(' (')[0]}"
        traceback.print_exc(-2)
        return "WRONG"
    return "works, with " + ("pages" if not spec.states else "both" if spec.paged else "checkpoints")


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    kinds = defaultdict(list)
    for kind in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        print(kind, file=sys.stderr, flush=True)
        kinds[outcome(kind)].append(kind)
    for result, names in sorted(kinds.items(), reverse=True):
        print(f"| {result} ({len(names)}) | {', '.join(names)} |")
    return "WRONG" in kinds


if __name__ == "__main__":
    sys.exit(main())
