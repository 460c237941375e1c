"""Reads `--hosts`: a list, or a file that is plain, Open MPI's, MPICH's, an Ansible INI inventory or a table."""

import contextlib
import ipaddress
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from xferbench import files
from xferbench.control.hosts import MAX_HOSTS, Login, expand, is_host_name, split_list
from xferbench.errors import UsageError, prefixed
from xferbench.units import MIB

_MAX_MENTIONS = 64 * MAX_HOSTS  # a scheduler's file may name a host once for each core
_MAX_LINE_CHARACTERS = 128 * 1024
_SSH_PORT = 22
_MAX_PROCESSES = 1024

# Maps each login field to the attribute and column names that set it, in lower case and with underscores.
_FIELDS = {
    "address": re.compile(r"ansible_(ssh_)?host|ip(v[46])?(_?addr(ess)?)?|addr(ess)?"),
    "user": re.compile(r"(ansible_)?(ssh_?)?user(_?name)?|login"),
    "port": re.compile(r"(ansible_)?(ssh_?)?port"),
    "key_file": re.compile(r"ansible_(ssh_)?private_key_file"),
}
_NO_BEARING_ON_LOGIN = re.compile(
    r"(max_)?(slot|cpu|count|gpu|core|socket|board)s?(_max|_per_\w+)?|np|binding|ifhn|rack|role|notes?|comments?"
)
_ANSIBLE_LOGIN_VARIABLE = re.compile(r"ansible_(ssh_(?!pipelining)\w+|password|private_key\w*|connection)")
_NAME_COLUMN = re.compile(r"(host|node|server|machine)_?(name|list)?s?:?|names?|fqdn")
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_SECTION = re.compile(r"\[([\w.-]+)(?::(vars|children))?\]")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]+)\s*=\s*("[^"]*"|'[^']*'|[^\s,;]*(?:,[0-9:+-]+(?![\w.]))*)""")
_TARGET = re.compile(r"(?:(?P<user>[^@]*)@)?(?:\[(?P<v6>.*:.*:.*)\]|(?P<hosts>[^:]*))(?::(?P<number>[0-9]{1,9}))?")
_ANSIBLE_RANGE = re.compile(r"\[([0-9]+):([0-9]+)(?::([0-9]+))?\]")

_NumberedLine = tuple[int, str]
_Fields = dict[str, str]


def read_hosts(file_or_list: str) -> list[Login]:
    """Returns the hosts in the order given. A host that is named again, with the same login, counts once."""
    if os.path.exists(file_or_list) or "/" in re.sub(r"\[.*\]|ssh://", "", file_or_list):
        origin, logins = f"host file {file_or_list}", _read_file(file_or_list)
    else:
        origin, host_file = f"{file_or_list!r} is no file, and as a list it", _HostFile()
        if file_or_list.strip():
            host_file.add_line(file_or_list, may_list=True)
        logins = host_file.logins()
    if len(logins) < 2:
        raise UsageError(f"{origin} names {'only one host' if logins else 'no host'}; a cluster needs two or more")
    return logins


@dataclass
class _ListedHost:
    name: str
    fields: _Fields = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)


class _HostFile:
    """Collects the hosts of one host file or list, and merges repeated mentions of a host."""

    def __init__(self, is_ansible: bool = False) -> None:
        self.is_ansible = is_ansible
        self.hosts: dict[tuple[str, str | None], _ListedHost] = {}
        self._mentions = 0

    def add_line(self, line: str, *, may_list: bool = False, group: str = "all") -> None:
        """Adds a line such as `node01 slots=8 port=2201`. With `may_list` it can name several hosts."""
        fields: _Fields = {}
        for key, value in _ATTRIBUTE.findall(line):
            _merge(fields, self.attribute(key, value), "this line")
        words = split_list(re.sub("[\"']", " ", _ATTRIBUTE.sub(" ", line)))
        if len(words) == 2 and re.fullmatch("[0-9]{1,9}", words[1]):
            _merge(fields, _port_or_count(int(words.pop()), expects_port=False), "this line")
        # Several words are refused, or a title, or a column of racks or addresses, would be taken for hosts.
        if not words or line[0] == ";" or (len(words) > 1 and not may_list):
            raise UsageError(
                f"{_ATTRIBUTE.sub('', line)[:80]!r} is not one host or range; start a comment with #, and give "
                "columns a heading such as host,ip,user,port"
            )
        for word in words:
            self.add(word, fields, group)

    def attribute(self, key: str, value: str) -> _Fields:
        """Returns the login fields that `key=value` sets. Errors leave out the value, which may be a password."""
        key, value = _normalized(key), value.strip("\"'")
        if self.is_ansible and not key.startswith("ansible_"):
            return {}
        if name := _field_name(key):
            return {name: _checked(name, value)}
        if self.is_ansible:
            is_harmless = not _ANSIBLE_LOGIN_VARIABLE.fullmatch(key) or (key, value) == ("ansible_connection", "ssh")
        else:
            is_harmless = bool(_NO_BEARING_ON_LOGIN.fullmatch(key))
        if not is_harmless:
            raise UsageError(f"{key[:80]}= cannot be honoured; remove it, and set logins up in ssh's config or --ssh")
        return {}

    def add(self, target: str, given: _Fields, group: str = "all") -> None:
        """Adds the hosts of `[user@]hosts[:number]`."""
        text = _ANSIBLE_RANGE.sub(lambda m: f"[{m[1]}-{m[2]}/{m[3] or 1}]", target.removeprefix("ssh://"))
        user, at, address = text.rpartition("@")
        if not (match := _TARGET.fullmatch(f"{user}{at}[{address}]" if _is_ipv6(address) else text)):
            raise UsageError(f"{address[:80]!r} is not a host name, nor a range like node[01-32]")
        if re.search(r"[\s,;]", re.sub(r"\[[^\[\]]*\]", "", address)):
            raise UsageError(f"{address[:80]!r} is not one host or range")
        fields = dict(given)
        if at:
            _merge(fields, {"user": _checked("user", user)}, address)
        if match["number"]:
            _merge(fields, _port_or_count(int(match["number"]), self.is_ansible or bool(at or match["v6"])), address)
        for name in [match["v6"]] if match["v6"] else expand(match["hosts"]) or [address]:
            # Ansible knows a host by its name alone. Elsewhere two ports of one address lead to two hosts.
            key = (_checked("address", name).lower(), None if self.is_ansible else fields.get("port"))
            host = self.hosts.setdefault(key, _ListedHost(name))
            _merge(host.fields, fields, name)
            host.groups.add(group)
            self._mentions += 1
        if len(self.hosts) > MAX_HOSTS or self._mentions > _MAX_MENTIONS:
            raise UsageError(f"the hosts are over the limit of {MAX_HOSTS}, or of {_MAX_MENTIONS} with repeats")

    def logins(self) -> list[Login]:
        ports_by_name = Counter(name for name, _ in self.hosts)
        return [
            Login(
                name=f"{host.name}:{port}" if port and ports_by_name[name] > 1 else host.name,
                address=host.fields.get("address", host.name),
                user=host.fields.get("user"),
                port=int(host.fields["port"]) if "port" in host.fields else None,
                key_file=host.fields.get("key_file"),
            )
            for (name, port), host in self.hosts.items()
        ]


def _normalized(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _field_name(key: str) -> str | None:
    return next((name for name, pattern in _FIELDS.items() if pattern.fullmatch(key)), None)


def _is_ipv6(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.IPv6Address(text))
    return False


def _checked(name: str, value: str) -> str:
    """Returns `value` if it is valid for the login field `name`, and raises UsageError if not."""
    if name == "port":
        if not re.fullmatch("[0-9]{1,5}", value) or not 0 < int(value) < 1 << 16:
            raise UsageError(f"{value[:80]!r} is not a port from 1 to 65535")
        return str(int(value))
    if name == "user" and not re.fullmatch(r"\w[\w.@-]{0,255}", value, re.ASCII):
        raise UsageError(f"{value.partition(':')[0][:80]!r} is not a user name, or has a password after it")
    if name == "address" and (not is_host_name(value) or value.isdigit() or (":" in value and not _is_ipv6(value))):
        raise UsageError(f"{value[:80]!r} is not a host name")
    if name == "key_file" and (not value or "{{" in value):
        raise UsageError(f"{value[:80]!r} is not the path of a key")
    return value


def _port_or_count(number: int, expects_port: bool) -> _Fields:
    """Reads the number after a host as a port or a process count: MPICH writes a count where others write a port."""
    if number == _SSH_PORT or number > (100 if expects_port else _MAX_PROCESSES):
        return {"port": _checked("port", str(number))}
    if number > 100 and number % 4:  # process counts are usually multiples of 4, such as 192, unlike ports such as 222
        raise UsageError(f"{number} may be a port or a count of processes; write port={number} or slots={number}")
    return {"count": str(number)}


def _merge(fields: _Fields, more: _Fields, owner: str) -> None:
    for name, value in more.items():
        if fields.setdefault(name, value) != value:
            raise UsageError(f"{owner[:80]} is given the {name} {fields[name]} and also {value}; keep one")


def _read_file(path: str) -> list[Login]:
    text = files.read_text(path, "host file", max_bytes=MIB)
    raw = dict(enumerate(text.split("\n"), 1))
    if max(map(len, raw.values())) > _MAX_LINE_CHARACTERS:
        raise UsageError(f"host file {path} has a line over the limit of {_MAX_LINE_CHARACTERS} characters")
    bare = ((number, _COMMENT.sub("", line.strip()).strip()) for number, line in raw.items())
    lines = [(number, line) for number, line in bare if re.search(r"""[^\s,;"']""", line)]
    host_file = _HostFile(any(_SECTION.fullmatch(line) or re.search(r"\bansible_\w+\s*=", line) for _, line in lines))
    with prefixed(f"host file {path}, "):
        if host_file.is_ansible:
            _read_ansible(host_file, [(number, line) for number, line in lines if line[0] != ";"])
        elif lines and (heading := _find_heading(lines[0][0], raw[lines[0][0]])):
            _read_table(host_file, *heading, [(number, raw[number]) for number, _ in lines[1:]])
        else:
            for number, line in lines:
                with prefixed(f"line {number}: "):
                    host_file.add_line(line, may_list=len(lines) == 1)
    return host_file.logins()


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(_COMMENT.sub("", line).split())
    return [_COMMENT.sub("", cell).strip() for cell in files.split_cells(line, separator)]


def _find_heading(number: int, line: str) -> tuple[str, list[str | None]] | None:
    """Returns a table's separator and the field that each column holds, or None if the line is no heading."""
    bare = _COMMENT.sub("", line).strip()
    is_one_column = _NAME_COLUMN.fullmatch(_normalized(bare))
    separator = next(iter(files.separators_in(bare, ",;\t")), "," if is_one_column else " ")
    titles = _cells(line, separator)
    keys = [_normalized(title) for title in titles]
    columns = ["name" if _NAME_COLUMN.fullmatch(key) else _field_name(key) for key in keys]
    if "=" in bare or any(key.isdigit() for key in keys) or not {"name", "address"} & {*columns}:
        return None
    known = [
        title
        for title, key, column in zip(titles, keys, columns, strict=True)
        if column or _NO_BEARING_ON_LOGIN.fullmatch(key)
    ]
    if separator == " " and len(known) * 2 < len(titles):  # this is a title, not a heading, and add_line will refuse it
        return None
    with prefixed(f"line {number}: "):
        if len(known) == 1 and re.fullmatch("(?i:server)|host|node|machine", known[0]):
            raise UsageError(f"{known[0]!r} may be a heading or a host; write Hostname, or {known[0]} slots=1")
        if repeated := [column for column in columns if column and columns.count(column) > 1]:
            raise UsageError(f"two columns give the host's {repeated[0]}; keep one")
    return separator, columns


def _read_table(host_file: _HostFile, separator: str, columns: list[str | None], rows: list[_NumberedLine]) -> None:
    for number, line in rows:
        with prefixed(f"line {number}: "):
            cells = _cells(line, separator)
            if number == rows[-1][0] and _TOTAL.fullmatch(cells[0]):
                continue
            # Between spaces an empty cell cannot be seen, and the later ones would move to the wrong columns.
            if any(cells[len(columns) :]) or (separator == " " and len(cells) < len(columns)):
                raise UsageError(f"it has {len(cells)} columns, and the heading has {len(columns)}")
            row = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
            if not (target := row.pop("name", None) or row.pop("address", None)):
                raise UsageError("it names no host")
            if len(columns) == 1:
                host_file.add_line(target)
            else:
                host_file.add(target, {name: _checked(name, value) for name, value in row.items()})


def _read_ansible(host_file: _HostFile, lines: list[_NumberedLine]) -> None:
    variables: dict[str, _Fields] = defaultdict(dict)  # the login fields that each group sets
    parents: dict[str, set[str]] = defaultdict(set)
    first_lines: dict[str, int] = {}  # the line on which each group is first named
    defined, group, kind = {"all", "ungrouped"}, "ungrouped", None
    for number, line in lines:
        with prefixed(f"line {number}: "):
            if section := _SECTION.fullmatch(line):
                group, kind = section.groups()
                first_lines.setdefault(group, number)
                if kind != "vars":
                    defined.add(group)
            elif kind == "children":
                first_lines.setdefault(line, number)
                parents[line].add(group)
            elif kind == "vars":
                key, equals, value = line.partition("=")
                if not equals:
                    raise UsageError(f"[{group}:vars] takes only lines like key=value")
                _merge(variables[group], host_file.attribute(key, value.strip()), f"group {group}")
            else:
                host_file.add_line(line, group=group)
    for group, number in first_lines.items():
        if group not in defined:
            raise UsageError(f"line {number}: there is no group [{group[:80]}]")
    for host in host_file.hosts.values():
        host.fields = variables["all"] | _inherited(host, variables, parents, first_lines)


def _inherited(
    host: _ListedHost, variables: dict[str, _Fields], parents: dict[str, set[str]], first_lines: dict[str, int]
) -> _Fields:
    """Returns the host's fields with those of its groups. The host's own count first, and then the nearest group's."""
    fields, seen, groups = host.fields, {"all"}, host.groups
    while groups := groups - seen:
        level: _Fields = {}
        for group in sorted(groups):
            unset = {name: value for name, value in variables[group].items() if name not in fields}
            with prefixed(f"line {first_lines.get(group, 1)}: "):
                _merge(level, unset, host.name)
        fields, seen = level | fields, seen | groups
        groups = {parent for group in groups for parent in parents[group]}
    return fields
