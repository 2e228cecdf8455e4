"""Entry point of the `limner` command."""

import gc
import threading

_GC_PAUSE_SECONDS = 0.5


def run_cli_process() -> int:
    """Run the command line as a process of its own, and return its exit code.

    A short command spends most of its time on imports, which create many objects and little garbage. So garbage
    collection is paused at first, and the final collection at interpreter exit is skipped.
    """
    gc.disable()
    gc_timer = threading.Timer(_GC_PAUSE_SECONDS, gc.enable)
    gc_timer.daemon = True
    gc_timer.start()
    from limner.cli.app import main

    exit_code = main()
    gc.freeze()
    return exit_code


if __name__ == "__main__":
    raise SystemExit(run_cli_process())
