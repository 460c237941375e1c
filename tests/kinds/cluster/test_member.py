import contextlib

import pytest

from xferbench.errors import RunError
from xferbench.kinds.cluster.member import _Workers
from xferbench.kinds.cluster.messages import StartTargets
from xferbench.kinds.cluster.options import ClusterOptions


def test_a_member_serves_only_on_a_nic_that_its_own_user_named():
    with contextlib.closing(_Workers(ClusterOptions(device_list="lo"), "a secret")) as workers:
        with pytest.raises(RunError, match="--device-list does not name"):
            workers.serve(StartTargets("eth1", 1))
        assert len(workers.serve(StartTargets("lo", 1)).addresses) == 1
