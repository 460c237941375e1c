"""The nixl-storage backend: transfers to files or objects through NIXL's storage plugins. It needs no target.

An agent addresses storage by its own name. xferbench fills and checks the storage without NIXL.
"""

import contextlib
import os
from dataclasses import dataclass

from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.options import NIXL_STORAGE_PLUGINS
from xferbench.backends.support import file_region, nixl_agent, nixl_library
from xferbench.backends.support.file_region import FileOptions, FileRegion
from xferbench.backends.support.nixl_agent import Agent, NixlOptions
from xferbench.backends.support.nixl_transfer import NixlTransfer, RemoteMemory
from xferbench.backends.support.object_region import ObjectRegion
from xferbench.backends.support.object_stores import STORES
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError, Unavailable, unknown_choice
from xferbench.memory.region import Region
from xferbench.settings import Settings, option_name
from xferbench.traits import Traits

_MAX_OBJECTS = 64
_DRAIN_TIMEOUT_S = 2.0
_POSIX_QUEUES = {"use_aio": "Linux AIO", "use_uring": "io_uring", "use_posix_aio": "POSIX AIO"}  # in NIXL's priority
_GDS_WARNING = "cuFile does not say whether it copied through DRAM (compatibility mode); gdscheck -p shows if it must"


@dataclass(frozen=True, kw_only=True)
class NixlStorageOptions(NixlOptions, FileOptions):
    pass


def _plugin(options: Settings) -> str:
    given = options.part(NixlOptions).nixl_backend
    plugin = "POSIX" if given == NixlOptions.nixl_backend else given.upper()
    if plugin not in NIXL_STORAGE_PLUGINS:
        raise unknown_choice("NIXL storage plugin", plugin, NIXL_STORAGE_PLUGINS)
    return plugin


class _ObjectTransfer(NixlTransfer):
    objects: ObjectRegion

    def failure(self) -> BaseException:
        cause = super().failure()
        try:
            self.objects.check_access()
        except RunError as error:
            self.objects.has_failed = True
            return RunError(f"a NIXL transfer failed: {error}")
        return cause


class _StorageExposure(Exposure):
    def __init__(self, region: Region) -> None:
        super().__init__({"storage": region})
        self._region = region

    def answer(self, job: Job) -> None:
        if isinstance(self._region, ObjectRegion):
            self._region.add_blocks(job)


class _StorageLink(Link):
    def __init__(self, region: Region, storage: Region, setup: Setup) -> None:
        super().__init__()
        self._storage, self._setup, self._plugin = storage, setup, _plugin(setup.options)
        self._merges = setup.options.part(NixlOptions).prepared_xfer
        self._file_options_given = setup.options.part(FileOptions).changed()
        with self.closing_on_error():
            self._agents = [self.owning(Agent(region, setup, self._plugin)) for _ in range(setup.lanes)]

    def prepare(self, job: Job) -> Transfer:
        agent = self._agents[job.lane]
        with contextlib.ExitStack() as registration:
            if isinstance(self._storage, ObjectRegion):
                transfer = self._to_objects(agent, self._storage, job, registration)
            else:
                assert isinstance(self._storage, FileRegion)
                transfer = self._to_file(agent, self._storage, job, registration)
            transfer.registration.push(registration.pop_all())
        # These plugins cancel nothing: a late write would use a freed request, or make an object that we have deleted.
        transfer.cleanup.callback(transfer.finish, _DRAIN_TIMEOUT_S)
        return transfer

    def _to_objects(self, agent: Agent, objects: ObjectRegion, job: Job, until: contextlib.ExitStack) -> NixlTransfer:
        offsets = job.blocks.remote.ravel().tolist()
        agent.register("object", [(0, job.blocks.block_bytes, at, objects.key_of(at)) for at in offsets], until)
        path, far = f"NIXL {self._plugin}, an object for each block", RemoteMemory(agent.name.encode(), "object")
        transfer = _ObjectTransfer(path, agent, far, job, self._merges)
        transfer.objects, transfer.traits = objects, Traits(modes=(self._plugin,))
        for name in self._file_options_given:
            transfer.warnings.append(f"{option_name(name)} has no effect: it is for files, not objects")
        return transfer

    def _to_file(self, agent: Agent, files: FileRegion, job: Job, until: contextlib.ExitStack) -> NixlTransfer:
        file, shift = files.place_of(job.lane)
        file_region.require_alignment(job.blocks, file, shift)
        agent.register("file", [(0, os.fstat(file.timed).st_size, file.timed, "")], until)
        modes, far = files.modes(job.op), RemoteMemory(agent.name.encode(), "file", shift % (1 << 64), file.timed)
        path = ", ".join([f"NIXL {self._plugin}", self._io_api(), *modes])
        transfer = NixlTransfer(path, agent, far, job, self._merges)
        transfer.traits = Traits(modes=modes)
        transfer.warnings += files.warnings(file)
        if self._plugin != "POSIX":
            transfer.warnings.append(_GDS_WARNING)
        return transfer

    def _io_api(self) -> str:
        if self._plugin != "POSIX":
            return "cuFile, perhaps in compatibility mode"
        parameters = nixl_agent.parameters_of(self._setup)
        chosen = (name for key, name in _POSIX_QUEUES.items() if parameters.get(key, "").lower() in ("true", "1"))
        return next(chosen, "its default queue")


class NixlStorage(Backend):
    options = NixlStorageOptions
    own_target_seg = "file"
    renews = True
    tidying_s = 10.0

    def __init__(self) -> None:
        self._leftovers: set[str] = set()

    def probe(self, route: Route) -> None:
        nixl_library.find_library()
        if route.initiator.seg == "vram" and not _plugin(route.options).startswith("GDS"):
            raise Unavailable(f"NIXL's {_plugin(route.options)} plugin does not move VRAM", "use DRAM, or GDS")
        if _plugin(route.options) not in STORES:
            file_region.check_places(route.options.part(FileOptions))

    def most_blocks(self, options: Settings) -> int | None:
        return _MAX_OBJECTS if _plugin(options) in STORES else None

    def load(self, setup: Setup) -> dict[str, str]:
        nixl_agent.load_plugin(_plugin(setup.options), setup)
        return nixl_library.versions(_plugin(setup.options))

    def allocate(self, setup: Setup, size_bytes: int) -> Region:
        if setup.role != "target":
            return super().allocate(setup, size_bytes)
        if store := STORES.get(_plugin(setup.options)):
            # Two tries fit the timeout, so that the client names a silent server before the watchdog sees a stall.
            client = store(nixl_agent.parameters_of(setup), setup.timeout_s / 3)
            return ObjectRegion(size_bytes, client, self._leftovers)
        return FileRegion(size_bytes, setup.lanes, setup.options.part(FileOptions))

    def take_leftovers(self) -> list[str]:
        leftovers, self._leftovers = self._leftovers, set()
        return sorted(leftovers)

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return _StorageExposure(region)

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _StorageLink(region, offer["storage"], setup)
