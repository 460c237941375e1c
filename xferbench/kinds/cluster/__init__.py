"""Measures many hosts in pairs, to name the host, NIC, GPU or link that is at fault."""

from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.kinds import Kind

KIND = Kind(
    help="""Measure many hosts in pairs, and name the bad host, NIC, GPU, link, switch or path.

    Run it once on each host under srun, mpirun, torchrun or an Indexed Job, or give --hosts. It exits with 0 for
    a pass, 1 if a part fails, and 3 if the run was inconclusive.
    """,
    examples={
        "Start on 32 hosts through ssh": "--hosts 'node[01-32]'",
        "Test every NIC, with a few partners for each host": "--hosts hosts.txt --device-list all --pairs quick",
        "After a repair, see whether the suspects are mended": "--hosts hosts.txt --retest fleet.json",
    },
    options=ClusterOptions,
    point=ClusterPoint,
    view=f"{__name__}.view:VIEW",
    run=f"{__name__}.coordinator:run",
)
