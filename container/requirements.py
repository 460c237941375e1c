"""Prints the packages that xferbench needs, one a line. With --slim, it prints those of the slim image and folder."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOT_IN_SLIM = ("huggingface-hub", "matplotlib", "scipy", "torch")
# Otherwise torch brings NVRTC. What CUDA 12's compiles also runs under the drivers of CUDA 13, but not the reverse.
ONLY_IN_SLIM = ("nvidia-cuda-nvrtc-cu12>=12.8",)


def read_pyproject() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def requirements(is_slim: bool) -> list[str]:
    full = read_pyproject()["project"]["dependencies"]
    if not is_slim:
        return full
    return [*(each for each in full if re.split(r"[^\w-]", each)[0] not in NOT_IN_SLIM), *ONLY_IN_SLIM]


if __name__ == "__main__":
    print(*requirements("--slim" in sys.argv), sep="\n")
