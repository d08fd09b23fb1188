"""`megaplug`, after importing Bridge and waiting for a line of input, so that all runs can import at once."""

import contextlib
import sys

from core_hooks.cli import main

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        import megatron.bridge.training.gpt_step
        import megatron.bridge.training.pretrain  # noqa: F401
    print("imported", flush=True)
    sys.exit(main(sys.argv[1:]) if sys.stdin.readline() else 1)
