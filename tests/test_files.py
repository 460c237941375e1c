import codecs
import random
import sys
import threading
from pathlib import Path

import pytest

from xferbench import files
from xferbench.control.secret import derive_keys
from xferbench.errors import UsageError

TEXTS = ["", "0", "é", "0 4K\n1 0\n", "5 µs ± 1°\n", "“Zoë” € 5", "x#9$~^&*{}|!ü?", "# coding: latin-1\nü", "\x1b[0mä"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_short_and_odd_texts_read_in_every_encoding(tmp_path, encoding):
    chance = random.Random(1)
    secrets = ["".join(chance.choices("aZ09+/=_-!$%é§ ", k=chance.randrange(1, 60))) + "äx" for _ in range(100)]
    for text in [*TEXTS, *secrets, "0," * 9000 + "é"]:
        mark = codecs.BOM_UTF16_BE if encoding == "utf-16-be" else b""
        (tmp_path / "file").write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
        assert files.read_text(tmp_path / "file", "file") == text


@pytest.mark.parametrize("content", [b"\x7fELF\x02\0\0\0", b"\x81\x8d\x8f", "ab".encode("utf-32")])
def test_what_is_not_text_is_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match="not a text file"):
        files.read_text(tmp_path / "file", "file")


def test_writers_with_one_thread_id_do_not_share_a_draft(tmp_path, monkeypatch):
    """As in two containers that share a folder."""
    monkeypatch.setattr(threading, "get_native_id", lambda: 1)
    replace = Path.replace

    def overtaken(draft, final):
        monkeypatch.setattr(Path, "replace", replace)
        files.check_writable(tmp_path / "second")
        files.write_atomically(tmp_path / "second", b"2")
        replace(draft, final)

    monkeypatch.setattr(Path, "replace", overtaken)
    files.write_atomically(tmp_path / "first", b"1")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"first": b"1", "second": b"2"}


def test_a_secret_gives_the_same_keys_in_an_ascii_locale(cli):
    (cli.folder / "token").write_text("sécret", encoding="utf-8")
    code = "from xferbench.control.secret import *; print(derive_keys(find_token('token')))"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert cli(program=(sys.executable, "-P", "-c", code), env=ascii_only).stdout.strip() == str(derive_keys("sécret"))
