"""Only what a run wrote is deleted, and only by that run. No file of the user's is replaced."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import (
    ALL_ENGINES,
    ONE_RANK,
    QUICK,
    checkpoint_folder,
    edit_json,
    files_below,
    hpcckpt,
    launch,
    records,
    rendered,
    with_own_mounts,
)
from tests.synthetic import make_run


def written(line="", at="run"):
    run = rendered(f"{ONE_RANK} {line}", at=at)
    launch(run, "write").expect(0)
    return run


@pytest.mark.starts_jobs
def test_a_copy_deletes_nothing_wherever_the_original_has_gone():
    run = written("--checkpoint-folder scratch --keep")
    launch(run, "read").expect(0)
    before, folder = files_below("scratch"), checkpoint_folder(run)
    shutil.copytree(run, "copy")
    hpcckpt("clean copy").expect(2, "nothing was removed", str(run))
    run.rename("moved")
    for command in ("clean", "clean-after-read"):
        hpcckpt(command, "copy").expect(2, "may be a copy", str(folder))
    assert files_below("scratch") == before
    rendered(QUICK)  # Another run takes its place.
    hpcckpt("clean moved").expect(0, f"Removed {folder}")
    assert not os.listdir("scratch")


@pytest.mark.starts_jobs
def test_checkpoints_that_have_moved_with_their_run_are_found():
    written().rename("moved")
    shutil.copytree("moved", "of an earlier release")
    edit_json(Path("of an earlier release/plan.json"), lambda plan: plan.pop("run_dir_inode"))
    hpcckpt("clean 'of an earlier release'").expect(2, "of an earlier release/checkpoints/hpcckpt-")
    hpcckpt("clean moved").expect(0, "Removed", "moved/checkpoints/hpcckpt-")
    assert not Path("moved/checkpoints").exists()


@pytest.mark.starts_jobs
def test_a_script_refuses_another_run_in_the_place_of_its_own():
    rendered(QUICK).rename("moved")
    other = rendered(QUICK)
    launch(Path("moved"), "write").expect(1, "now holds run")
    assert not records(other) and not records("moved")


@pytest.mark.parametrize("remover", ["clean", "the read job", "a second write"])
@pytest.mark.starts_jobs
def test_what_others_put_among_the_checkpoints_stays(remover):
    run = written("--hpc")
    folder = checkpoint_folder(run)
    other = shutil.copytree(folder, "copy")  # As another run's, given this folder for its own.
    other = Path(other).rename(folder / "hpcckpt-0123abcd")
    places = ["notes", "001-write/notes", "001-write/0-raw/step-1.bak/rank-0.bin"]
    places += ["001-write/0-raw/step-2/MD5SUMS", "001-write/0-raw/step-99/rank-0.bin"]
    for place in places:
        (folder / place).parent.mkdir(exist_ok=True)
        (folder / place).write_text("mine")
    theirs = [*(folder / place for place in places), *files_below(other)]
    if remover == "clean":
        for _ in range(2):
            hpcckpt("clean run").expect(0, "did not write 001-write/0-raw/step-1.bak", "and 2 more")
    else:
        launch(run, "read" if remover == "the read job" else "write").expect(0)
    assert all(path.exists() for path in theirs)
    assert not list(folder.glob("001-write/0-raw/step-[12]/rank-*"))


@pytest.mark.starts_jobs
def test_nothing_is_left_of_any_engine():
    line = f"--size 1MiB --checkpoints 2 --keep-last 1 {ALL_ENGINES} --checkpoint-folder scratch"
    launch(rendered(line), "write").expect(0)
    shutil.rmtree(next(Path("scratch").glob("*/*/*-raw/step-2")))
    hpcckpt("clean run").expect(0, "Removed")
    assert not os.listdir("scratch")


@pytest.mark.starts_jobs
def test_clean_follows_no_symlink_and_needs_the_mark():
    run = written()
    folder, precious = checkpoint_folder(run), Path("precious/step-1/rank-0.bin").absolute()
    precious.parent.mkdir(parents=True)
    precious.write_text("mine")
    links = [folder / name for name in ("002-write", "001-write/0-raw/step-0")]
    links.append(folder / "001-write/0-raw/step-1/rank-7.bin")
    for link in links:
        link.symlink_to(precious.parent)
    mark = folder / "hpcckpt-run-id"
    original = mark.read_text()
    mark.write_text("another run")
    hpcckpt("clean", run).expect(1, "left alone")
    launch(run, "write").expect(1, "left alone")
    mark.write_text(original)
    hpcckpt("clean", run).expect(0, "Removed", "did not write")
    assert all(link.is_symlink() for link in links)
    shutil.rmtree(folder)
    folder.symlink_to(precious.parents[1])
    (folder / mark.name).write_text(original)
    hpcckpt("clean", run).expect(1, "left alone")
    assert precious.read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "name", "code"),
    [
        ("history runs", "runs/history.html", 0),
        ("compare runs/a runs/b", "hpcckpt-compare.html", 0),
        ("compare runs/a runs/b", "hpcckpt-scaling.svg", 0),
        *(("collect runs/a", f"runs/a/report.{kind}", 1) for kind in ("html", "md", "csv", "json")),
    ],
)
def test_a_command_replaces_its_own_file_and_never_the_users(line, name, code):
    make_run("runs/a")
    make_run("runs/b", "nodes=4")
    hpcckpt(line).expect(0)
    Path(name).write_text(Path(name).read_text() + "outdated")
    hpcckpt(line).expect(0)
    assert "outdated" not in Path(name).read_text()
    Path(name).write_text("my notes on hpcckpt")
    hpcckpt(line).expect(code, "PASS" if code else "run", name, "did not write")
    assert Path(name).read_text() == "my notes on hpcckpt"


def test_a_file_that_is_named_is_replaced():
    make_run("runs/a")
    Path("mine.html").write_text("mine")
    hpcckpt("history runs --page mine.html").expect(0)
    assert "History" in Path("mine.html").read_text()


def test_a_report_that_finds_no_room_is_an_error():
    make_run("run")
    Path("small").mkdir()
    script = """mount -t tmpfs -o size=1m tmpfs small; cp -a run small; cat /dev/zero >small/filler
hpcckpt collect small/run"""
    with_own_mounts("-c", script).expect(1, "PASS", "report.json was not written: No space left")
