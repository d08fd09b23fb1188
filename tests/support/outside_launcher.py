"""Start the command line once for each rank, as torchrun and srun do. Runs where Bridge is imported."""

import os
import sys
import tempfile


def start(words, environments):
    """Each rank's exit status and standard error."""
    ranks = []
    for environment in environments:
        errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        if not (child := os.fork()):
            os.dup2(errors.fileno(), 2)
            os.environ.update(environment)
            status = 2
            try:
                status = sys.modules["__main__"].command({"words": words})  # its workers need no import either
            finally:
                sys.stderr.flush()
                os._exit(status)
        ranks.append((child, errors))
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child, _ in ranks]
    return statuses, [os.pread(errors.fileno(), 1 << 20, 0).decode() for _, errors in ranks]
