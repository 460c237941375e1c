"""Settings that only some backends read. Each side has its own; they never travel to the peer."""

from dataclasses import dataclass

from xferbench import settings
from xferbench.settings import setting


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(settings.Settings):
    """The part that a target takes too."""

    data_address: str | None = setting(
        None,
        settings.text,
        "ADDRESS",
        "This side's address for data. Default: the one that control uses.",
        changes="place",
    )
    data_port: int | None = setting(
        None,
        settings.integer(1, 65535),
        "PORT",
        "tcp: the port on which this side's target takes data. Default: any.",
        changes="nothing",
    )
    device_list: tuple[str, ...] = setting(
        (), settings.many(settings.text), "NIC,...", "This side's network devices for data."
    )
    nixl_backend: str = setting("UCX", settings.text, "NAME", "nixl: the NIXL plugin.")
    backend_param: tuple[str, ...] = setting(
        (), settings.key_values, "KEY=VALUE", "nixl: a parameter for the plugin; may be repeated."
    )
    enable_pt: bool = setting(False, settings.flag, "", "nixl: run NIXL's progress thread.")


@dataclass(frozen=True, kw_only=True)
class BackendOptions(NetworkOptions):
    filepath: str | None = setting(None, settings.text, "FOLDER", "file: where the files go.", changes="place")
    num_files: int | None = setting(
        None, settings.integer(1, 1024), "N", "file: spread the threads over this many files. Default: 1."
    )
    filenames: tuple[str, ...] = setting(
        (), settings.many(settings.text), "NAME,...", "file: use these files instead of unnamed ones.", changes="place"
    )
    overwrite_files: bool = setting(
        False, settings.flag, "", "file: allow destroying the content of existing files.", changes="nothing"
    )
    storage_enable_direct: bool = setting(False, settings.flag, "", "file: bypass the page cache with O_DIRECT.")
    storage_sync: bool = setting(False, settings.flag, "", "file: a write is done only once it is durable.")
