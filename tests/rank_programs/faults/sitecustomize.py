"""On PYTHONPATH, this plants faults in rank 1. The case's size or type says which, so that one run shows all."""

import sys

MISROUTED, WRONG_WEIGHT, LOST_ROW, STALE, IDLE_WHEN_TIMED = 21, 22, 23, 24, 25  # --tokens


def plant():
    import torch

    from xferbench.workloads.alltoall.direct import CpuExchange
    from xferbench.workloads.gemm_scatter import methods

    load, dispatch, combine, store_tile = (
        CpuExchange.load,
        CpuExchange.dispatch,
        CpuExchange.combine,
        methods.store_tile,
    )

    def fault(exchange):
        return exchange.shape.tokens if exchange.group.rank == 1 else None

    def faulty_load(self, *batch):
        if fault(self) != STALE or not self.count:
            load(self, *batch)
        if fault(self) == MISROUTED:
            self.inputs["ids"][3] = (self.inputs["ids"][3] + self.shape.local_experts) % self.shape.experts
        if fault(self) == WRONG_WEIGHT:
            self.inputs["weights"][3, 0] *= 1.001

    def faulty_dispatch(self):
        if fault(self) != IDLE_WHEN_TIMED or not hasattr(self, "_goes"):
            dispatch(self)

    def faulty_combine(self):
        combine(self)
        if fault(self) == LOST_ROW:
            self.combined[3] = 0

    def faulty_store(tile, parts, top, left):
        is_rank_1 = parts[0].storage_offset() == parts[0].shape[1]
        is_lost = is_rank_1 and (top, left) == (16, 32) and tile.dtype == torch.float16
        store_tile(tile, parts[:1] if is_lost else parts, top, left)

    CpuExchange.load, CpuExchange.dispatch, CpuExchange.combine = faulty_load, faulty_dispatch, faulty_combine
    methods.store_tile = faulty_store


if sys.orig_argv[-1] == "xferbench.workloads.ranks.rank":
    plant()
