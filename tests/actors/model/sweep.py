"""Serve a tiny random model of every causal architecture that transformers has, or of some.

It prints what docs/reference/architectures.md lists, and fails if any output is wrong.
"""

import logging
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvtier.actors.model.config import ModelError
from support.architectures import saved
from support.served import Served, check_serving


def outcome(kind, folder):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved(folder / "model", kind))
    except Exception as error:
        print(f"  {error!r:.200}", file=sys.stderr)
        return "not tried: transformers does not run it at this size"
    try:
        try:
            served = Served(folder / "model", folder / "store", "transformers")
        except ModelError as error:
            print(f"  {error}", file=sys.stderr)
            return f"refused: {str(error).partition(': ')[2].partition(' (')[0] or error}"
        with served:
            check_serving(served, model)
    except Exception:
        traceback.print_exc(-3)
        return "WRONG"
    return (
        f"served on copies: {reason.partition(' (')[0]}"
        if (reason := served.model.executor.copy_reason)
        else "served"
    )


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    kinds = defaultdict(list)
    for kind in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        print(kind, file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            kinds[outcome(kind, Path(folder))].append(kind)
    for result, names in sorted(kinds.items(), reverse=True):
        print(f"| {result} ({len(names)}) | {', '.join(names)} |")
    return "WRONG" in kinds


if __name__ == "__main__":
    sys.exit(main())
