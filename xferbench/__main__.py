import gc
import os

from xferbench import interrupts


def main() -> None:
    # First of all, so that Ctrl-C during the imports below is as orderly as at any other moment.
    interrupts.hold()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads spin, on the cores being measured
    gc.set_threshold(50_000)  # at the default, collections take a tenth of the time to import
    from xferbench.cli.main import run_and_exit

    run_and_exit()


if __name__ == "__main__":
    main()
