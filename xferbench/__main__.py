import gc
import os

from xferbench import interrupts


def _fill_closed_streams() -> None:
    """Else a socket would take the number of one, and children would write their messages into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> None:
    # First of all, so that Ctrl-C during the imports below is as orderly as at any other moment.
    interrupts.hold()
    _fill_closed_streams()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads spin, on the cores being measured
    gc.set_threshold(50_000)  # at the default, collections take a tenth of the time to import
    from xferbench.cli.main import run_and_exit

    run_and_exit()


if __name__ == "__main__":
    main()
