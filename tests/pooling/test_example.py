"""examples/ask_folder.py, with published models."""

import runpy
from pathlib import Path

import pytest
from support import SMOL

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "ask_folder.py")
NOTES = {
    "garden.md": "# Garden\n\nTomatoes go out in May.\n\nThe shed's key hangs in the hall.",
    "trips/Ferry.TXT": "Pack light.\n\nThe ferry to Mull leaves from\nOban, at the north pier.",
    "soup.txt": "Sweat two onions in butter. " * 100,
    "photo.png": "The ferry to Mull leaves from Dover.",
}


def ask(monkeypatch, folder):
    question = "Where does the Mull ferry leave from?"
    monkeypatch.setattr("sys.argv", [EXAMPLE, str(folder), question, "--model", SMOL])
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_it_answers_from_the_right_file(tmp_path, monkeypatch, capsys):
    for name, text in NOTES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    ask(monkeypatch, tmp_path)
    answer, sources = capsys.readouterr().out.split("\nFrom: ")
    assert "Oban" in answer
    assert sources.startswith("trips/Ferry.TXT")
    assert "photo" not in sources


def test_it_names_what_it_cannot_read(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="Found no text"):
        ask(monkeypatch, tmp_path / "absent")
    (tmp_path / "old.txt").write_text("Crème", encoding="cp1252")
    with pytest.raises(SystemExit, match=r"old\.txt as UTF-8"):
        ask(monkeypatch, tmp_path)
