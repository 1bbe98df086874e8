"""What a whole engine is asked, and the process in which it answers.

There are more prompts than places, and they end at different steps. So prefill mixes with decode,
long prompts come in chunks, and most batches are padded to a captured size.
"""

import faulthandler
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

PROMPT_LENGTHS = (150, 9, 70, 33, 2, 101, 17, 48, 5, 21, 130, 3, 12, 60)
CAPTURED = [1, 4, 8, 32]
BEST_TOKENS = 20


def requests(folder):
    """Each prompt, with the number of tokens to generate."""
    vocabulary = range(json.loads((folder / "config.json").read_text())["vocab_size"])
    return [
        (random.Random(length).choices(vocabulary, k=length), 6 + 3 * number)
        for number, length in enumerate(PROMPT_LENGTHS)
    ]


def run(serve):
    folder, answers, mode = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # An engine that is late says where it was.
    started = time.perf_counter()
    served = serve(Path(folder), compiled=mode == "compiled")
    Path(answers).write_text(json.dumps(served | {"elapsed_s": time.perf_counter() - started}))
    sys.stdout.flush()
    os._exit(0)  # Tearing an engine down takes seconds, and can hang.
