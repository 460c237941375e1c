#!/usr/bin/env python3
"""Fills a folder from which nodes install xferbench with no network and no compiler.

The nodes need glibc 2.28 or later, this machine's architecture, and the version of Python that runs this script.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("error: run this with the nodes' version of Python, which must be 3.11 or later")

from requirements import ROOT, read_pyproject, requirements

_GLIBC_MINOR = 28
# pip takes only the platforms that it is given, and not the older ones that they imply.
_MANYLINUX = [*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014"]
_PLATFORMS = [f"{tag}_{platform.machine()}" for tag in _MANYLINUX]


def run(doing: str, *command: str | Path) -> None:
    print(doing, file=sys.stderr)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\nerror: {doing} failed")


def fill(folder: Path, packages: list[str], scratch: Path) -> None:
    tools, wheels = scratch / "tools/bin", folder / "wheels"
    run("making an environment for the tools", sys.executable, "-m", "venv", tools.parent)
    run("installing auditwheel", tools / "pip", "install", "auditwheel>=6.8")

    download = [tools / "pip", "download", "--only-binary=:all:", "--dest", wheels]
    download += [f"--platform={name}" for name in _PLATFORMS]
    run(f"downloading wheels for glibc 2.{_GLIBC_MINOR}", *download, *packages)
    pins = sorted("==".join(wheel.name.split("-")[:2]) for wheel in wheels.iterdir())
    (folder / "requirements.txt").write_text("\n".join(pins) + "\n")
    # Debian's Python comes without pip, and `build.sh --wheelhouse` compiles the core itself.
    run("downloading the installers", *download, "pip", *read_pyproject()["build-system"]["requires"])

    run("building xferbench's wheel", tools / "pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
    repair = [tools / "auditwheel", "repair", "--patcher=none", "--only-plat", "--plat", _PLATFORMS[0]]
    run(f"checking it against glibc 2.{_GLIBC_MINOR}", *repair, "--wheel-dir", folder, *scratch.glob("*.whl"))

    (folder / "python-version").write_text(f"{sys.version_info.major}.{sys.version_info.minor}\n")
    shutil.copy(ROOT / "container/install.sh", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder to make.")
    parser.add_argument("--slim", action="store_true", help="Leave out torch and the other heavy packages.")
    parser.add_argument(
        "--with", dest="more", action="append", default=[], metavar="SPEC",
        help="Add a package or choose its version, such as nixl-cu13 or torch==2.10.0. May be repeated.",
    )  # fmt: skip
    options = parser.parse_args()
    folder = options.folder.resolve()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        parser.error(f"{options.folder} exists and is not an empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder gets its name last, so that a half-filled one never reaches the nodes.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".filling-") as scratch:
        fill(Path(scratch, "folder"), [*requirements(options.slim), *options.more], Path(scratch))
        Path(scratch, "folder").rename(folder)
    print(f"Copy {options.folder} to each node, and there run: sh {folder.name}/install.sh /opt/xferbench")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
