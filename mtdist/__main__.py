"""The entry point of the `mtdist` command."""

import signal
import sys
import traceback


def main() -> None:
    """Import the command line and run it.

    A failed import exits with 3. Python's own exit code, 1, would mean that the run completed.
    """
    # There is nothing to clean up yet, so Ctrl-C can end the process without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from mtdist import cli
    except Exception:
        traceback.print_exc()
        print("mtdist: the installation is broken: reinstall mtdist", file=sys.stderr)
        sys.exit(3)
    cli.main()


if __name__ == "__main__":
    main()
