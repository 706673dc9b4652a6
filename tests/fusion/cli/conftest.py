import pytest

from fusion.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run a command on a source given as text, in a folder of its own. It gives the status and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, source, *flags):
        (tmp_path / "input").write_text(source)
        status = main([name, "input", *map(str, flags)])
        out, err = capsys.readouterr()
        return status, out + err

    return run
