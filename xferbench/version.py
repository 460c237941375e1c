import re

__version__ = "0.2.0"


def describe_mismatch(host: str, host_version: str, coordinator_version: str = __version__) -> str:
    """Returns a sentence that names the versions of a cluster's host and coordinator, and the one to upgrade."""
    theirs, ours = ([*map(int, re.findall(r"\d{1,9}", text))] for text in (host_version, coordinator_version))
    older = host if theirs < ours else "the coordinator"
    return f"{host} has xferbench {host_version}, and the coordinator has {coordinator_version}; upgrade {older}"
