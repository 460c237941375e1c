"""What ranks report to the process that keeps their result."""

from xferbench.control.messages import Message
from xferbench.system.facts import Host


class Described(Message):
    host: Host


class Planned(Message):
    points: bytes  # MessagePack of the workload's own point type, as in Measured
    warnings: list[str]


class Advanced(Message):
    pass


class Measured(Message):
    points: bytes


Report = Described | Planned | Advanced | Measured
