"""A large translation continues where it stopped, and can be shared out."""

import os
import shutil
import tracemalloc
import zipfile

import pytest
from command_line import call

from mtgraph.cli import parts
from mtgraph.data.formats.readers import SideFile, read_side
from mtgraph.data.formats.rows import Layout
from mtgraph.evaluation import kept
from mtgraph.translation.translator import Translator


@pytest.fixture
def job(toy_run, tmp_path, monkeypatch, capfd):
    """Translates 11 lines in parts of 3. Returns the first line number of each group decoded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parts, "PART_LINES", 3)
    lines = (toy_run / "test.src").read_text("utf-8").splitlines()[:10]
    (tmp_path / "in").write_text("\n".join([*lines[:4], "", *lines[4:]]), "utf-8")
    translations = Translator.translations

    def translate(*flags, stop_at=None, model=toy_run):
        decoded = []

        def watched(self, group, numbers, **options):
            if numbers[0] == stop_at:
                raise KeyboardInterrupt
            decoded.append(numbers[0])
            return translations(self, group, numbers, **options)

        monkeypatch.setattr(Translator, "translations", watched)
        arguments = ["translate", model, "-i", "in", "-o", "out", "--n-best", 1, *flags]
        translate.printed = call(capfd, *arguments, expect=130 if stop_at else 0)
        return decoded

    return translate


def numbered(text):
    return [line.split("\t")[::2] for line in text.splitlines()]


def test_a_stopped_translation_continues_to_the_same_output(job, tmp_path):
    assert job() == [1, 4, 7, 10]
    whole = (tmp_path / "out").read_text("utf-8")
    assert [number for number, _ in numbered(whole)] == [str(n) for n in range(1, 12)]
    (tmp_path / "out").unlink()
    assert job(stop_at=10) == [1, 4, 7] and not (tmp_path / "out").exists()
    second = next(
        path for path in tmp_path.glob("out.parts/*") if '"4\\t' in path.read_text("utf-8")
    )
    second.write_text(second.read_text("utf-8").replace("e", "a", 9), "utf-8")
    assert job("--batch-tokens", 4000) == [4, 10]
    assert (tmp_path / "out").read_text("utf-8") == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_parts_of_other_text_flags_or_weights_are_not_used(job, toy_run, tmp_path):
    job(stop_at=10)
    assert job("--beam", 1) == [1, 4, 7, 10] and "are not used" in job.printed.err
    assert job(model=min((toy_run / "checkpoints").iterdir())) == [1, 4, 7, 10]
    (tmp_path / "in").write_text((tmp_path / "in").read_text("utf-8").replace("\n\n", "\n.\n"))
    assert job(model=shutil.copytree(toy_run / "model", "moved")) == [4, 10]


def test_parts_of_another_version_of_mtgraph_are_not_used(job, monkeypatch):
    job(stop_at=10)
    monkeypatch.setattr(kept, "_CODE", ["edited"])
    assert job() == [1, 4, 7, 10]


def test_the_last_shard_writes_the_output_and_a_late_one_has_nothing_to_do(job, tmp_path):
    job("--shard", "2/3")
    assert "waits for 3 parts" in job.printed.err and not (tmp_path / "out").exists()
    assert job("--shard", "1/3") == [1, 10] and job("--shard", "3/3") == [7]
    shared = (tmp_path / "out").read_text("utf-8")
    assert job("--shard", "1/3") == job() == []
    assert job() == [1, 4, 7, 10] and (tmp_path / "out").read_text("utf-8") == shared


def test_a_document_stays_in_one_part(job):
    assert job("--documents") == [1, 6]


@pytest.mark.slow
def test_two_processes_give_what_one_gives(toy_run, tmp_path, capfd):
    line = (toy_run / "test.src").read_text("utf-8").splitlines()[0]
    (tmp_path / "in").write_text(line + "\n" * (parts.PART_LINES + 5) + line, "utf-8")
    command = ["translate", toy_run, "-i", tmp_path / "in"]
    call(capfd, *command, "-o", tmp_path / "out", "--nproc", 2)
    assert (tmp_path / "out").read_text("utf-8") == call(capfd, *command).out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("text", ["a\n\nb\n", "<d>\na\nb\n<d>\nc\n", ""])
def test_a_file_in_passes_is_the_file_read_whole(tmp_path, text):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.en", text)
    whole = read_side(tmp_path / "a.zip/a.en", "en")
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(text)
    for path in tmp_path / "a.zip/a.en", tmp_path / f"/dev/fd/{reading}":
        file = SideFile(path, Layout(("en",), ("source",)))
        assert [line for line, _ in file] == whole.lines and file.lines == len(whole.lines)
        assert file.documents == (whole.document_starts and len(whole.document_starts))
    os.close(reading)


def test_a_file_in_passes_is_not_held_in_memory(tmp_path):
    (tmp_path / "in").write_text(("word " * 200 + "\n") * 20_000)
    tracemalloc.start()
    assert sum(1 for _ in SideFile(tmp_path / "in", Layout(("en",), ("source",)))) == 20_000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "in").stat().st_size / 4
