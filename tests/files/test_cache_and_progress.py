import sys

import pytest

from bitlane import progress
from bitlane.cache import cache_folder, replacing


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    for variable, folder in [
        ("BITLANE_CACHE", ""),
        ("XDG_CACHE_HOME", "bitlane"),
        ("HOME", ".cache/bitlane"),
    ]:
        monkeypatch.setenv(variable, str(tmp_path))
        assert cache_folder() == tmp_path / folder
        monkeypatch.delenv(variable)


def test_writers_at_once_do_not_mix(tmp_path):
    path = tmp_path / "new" / "file"
    with replacing(path) as slow:
        slow.write_text("slow")
        assert not path.exists()
        with replacing(path) as fast:
            fast.write_text("fast")
        assert path.read_text() == "fast"
    assert [file.read_text() for file in path.parent.iterdir()] == ["slow"]


@pytest.mark.parametrize(("terminal", "patience", "shown"), [(True, -1, True), (True, 60, False), (False, -1, False)])
def test_a_bar_needs_a_terminal_and_long_work(monkeypatch, capsys, terminal, patience, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    assert list(progress.track(range(5), "Reading [/x]")) == [0, 1, 2, 3, 4]
    printed = capsys.readouterr()
    assert not printed.out
    assert "Reading [/x]" in printed.err if shown else not printed.err
