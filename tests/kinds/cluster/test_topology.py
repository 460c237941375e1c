import pytest

from xferbench.errors import UsageError
from xferbench.kinds.cluster.topology import Topology, match_hosts, read_topology, slurm_switches

HOSTS = ["n01", "n02", "n03", "n04"]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "topology").write_bytes(text.encode(encoding))
    return Topology(match_hosts(read_topology(str(tmp_path / "topology")), HOSTS, "topology"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# ours\nSwitchName=s1 Nodes=n[01-02] LinkSpeed=4\n\nswitchname=s2 \\\r\n nodes=n03,n04\n"
        "SwitchName=t Switches=s[1-2]",
        "BlockName=s1 Nodes=n[01-02]\nBlockName=s2 Nodes=n[03-09]\nBlockSizes=2,4\n",
        "n01 s1\r\nn02\ts1 # a note\r\n\r\nn[03-04]  s2 spine\r\n",
        '"Host name";"Leaf switch"\n"N01.example.org";"s1"\nn02;s1\n;\nn03;s2\nn04;s2;\n',
        "Our fleet\nHostname,Switch,Spine\nnamenode,s3,core\nn[01-02],s1,core\nn[03-04],s2,core\n",
        "| host | switch |\n|---|---|\n| n01 | s1 |\n| n02 | s1 |\n| n03 | s2 |\n| n04 | s2 |\n",
    ],
)
def test_topologies_as_people_save_them(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).leaves == {"s1": HOSTS[:2], "s2": HOSTS[2:]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no host"),
        ("n[01-03] s1", "does not list 1 of the hosts, such as n04"),
        ("switch,host\ns1,n01", "hosts must be in the first column"),
        ("host,ip,switch\nn01,10.0.0.1,s1", "line 1: the column 'ip' would be read as switches"),
        ("Our fleet\nhost,switch,switch_port\nn01,s1,7", "line 2: the column 'switch_port'"),
        ("n01 s1\nn02\n", "line 2: expected HOST SWITCH"),
        ("n01 s1\nn01 s2", "line 2: n01 is already under s1"),
        ("SwitchName=a Nodes=n[01-04] Switches=b\nSwitchName=b Switches=a", "has a loop"),
        ("SwitchName=a Nodes=n[0-99999999]", "over the limit"),
        ("- topology: tree\n  tree:\n", "line 1: expected"),
    ],
)
def test_a_bad_topology_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, text)


def test_slurm_names_each_hosts_switches():
    variables = {"SLURM_TOPOLOGY_ADDR": "top.s1.n01.example.org", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node"}
    assert slurm_switches(variables) == ["s1", "top"]
    assert slurm_switches({"SLURM_TOPOLOGY_ADDR": "n01", "SLURM_TOPOLOGY_ADDR_PATTERN": "node"}) == []
    assert Topology({host: ["the-only-switch"] for host in HOSTS}).leaves == {}
