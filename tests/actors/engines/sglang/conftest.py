import os
import sys
from importlib.util import find_spec

if find_spec("sglang"):  # so that this process and the servers compile SGLang's page hash once between them
    os.environ["TORCH_EXTENSIONS_DIR"] = f"{sys.prefix}/cache/extensions"
