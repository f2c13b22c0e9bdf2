"""The cache on disk: whatever state it is in costs time and nothing else."""

import errno
import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from contract.cache import disk

CONTENT = bytes(range(256)) * 4


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIRING_CACHE_DIR", str(tmp_path / "made" / "here"))
    return tmp_path / "made" / "here" / "semiring-kernels"


def key(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def hits(name="a", content=CONTENT):
    """True if the entry is there, with this content. A missing one is written."""
    if (found := disk.read(key(name))) is None:
        disk.write(key(name), content)
    assert found in (None, content)
    return found is not None


def refuse(number):
    def refusing(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return refusing


def test_an_entry_is_computed_once_and_belongs_to_its_owner_alone(folder):
    umask = os.umask(0)
    try:
        assert [hits(), hits(), hits("b", b"other"), hits("b", b"other")] == [False, True] * 2
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600, 0o600]


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SEMIRING_CACHE_DIR")
    for name, value, parent in [
        ("XDG_CACHE_HOME", "relative", ".cache"),
        ("XDG_CACHE_HOME", str(tmp_path / "xdg"), "xdg"),
        ("SEMIRING_CACHE_DIR", "~/my own", "my own"),
    ]:
        monkeypatch.setenv(name, value)
        assert [hits(), hits()] == [False, True]
        assert len(list((tmp_path / parent / "semiring-kernels").iterdir())) == 1


@pytest.mark.parametrize("value", ["off", "OFF", "0", "", None])
def test_nothing_is_written_if_it_is_off_or_the_home_is_missing(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "missing" if value is None else tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("SEMIRING_CACHE_DIR")
    if value is not None:
        monkeypatch.setenv("SEMIRING_CACHE_DIR", value)
    assert not hits() and not hits() and not list(tmp_path.iterdir())


DAMAGE = {
    "empty": lambda path, _: path.write_bytes(b""),
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "one byte changed": lambda path, _: path.write_bytes(path.read_bytes()[:-1] + b"?"),
    "too long": lambda path, _: os.truncate(path, disk.MAX_BYTES + 1),
    "another entry": lambda path, other: path.write_bytes(other.read_bytes()),
    "a link": lambda path, other: (path.replace(other), path.symlink_to(other)),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path, 0o600)),
    "open to others": lambda path, _: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(folder, damage):
    hits(), hits("b", b"other")
    DAMAGE[damage](*(folder / f"{key(name)}.kernel" for name in "ab"))
    assert [hits(), hits()] == [False, True]


def test_a_file_in_the_folders_place_is_left_alone(folder):
    folder.parent.mkdir(parents=True)
    folder.write_text("notes")
    assert not hits() and not hits() and folder.read_text() == "notes"


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def reading(name, flags, *rest, real=os.open, **options):
        return (refuse(errno.EROFS) if flags & os.O_CREAT else real)(name, flags, *rest, **options)

    hits()
    # Permissions alone would not stop root, so the calls fail as on a read-only file system.
    monkeypatch.setattr(os, "open", reading)
    for name in "utime", "unlink", "mkdir":
        monkeypatch.setattr(os, name, refuse(errno.EROFS))
    assert hits() and not hits("b") and not hits("b")


def test_another_users_cache_is_neither_read_nor_written(folder, monkeypatch):
    hits()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not hits() and not hits("b") and len(list(folder.iterdir())) == 1
    monkeypatch.setenv("SEMIRING_CACHE_DIR", str(folder.parent / "new"))
    assert not hits() and not (folder.parent / "new").exists()


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_may_write_is_neither_read_nor_written(folder, mode):
    hits()
    folder.chmod(mode)
    assert not hits() and not hits("b") and len(list(folder.iterdir())) == 1


def test_a_full_disk_leaves_no_part_of_an_entry(folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(CONTENT) // 2, limits[1]))
    try:
        found = hits(), hits()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == (False, False) and not list(folder.iterdir())
    assert [hits(), hits()] == [False, True]


def test_an_entry_that_is_being_written_is_not_seen(folder, monkeypatch):
    def overtaken(*arguments, real=os.replace, **options):
        monkeypatch.setattr(os, "replace", real)
        found.append(hits())
        real(*arguments, **options)

    found = []
    monkeypatch.setattr(os, "replace", overtaken)
    assert not hits() and found == [False] and hits() and len(list(folder.iterdir())) == 1


def test_the_size_is_bounded_and_only_old_entries_go(folder, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 40 * len(CONTENT))
    hits("often")
    others = [folder / "notes.kernel", folder / key("c"), folder.parent / f"{key('c')}.kernel"]
    abandoned = folder / f"{key('d')}.kernel.{'0' * 16}.partial"
    for path in *others, abandoned:
        path.write_bytes(CONTENT)
        os.utime(path, (0, 0))
    for i in range(1, 100):
        assert not hits(i) and hits("often")
        os.utime(folder / f"{key(i)}.kernel", (i, i))
        ours = set(folder.iterdir()) - set(others)
        assert sum(path.stat().st_size for path in ours) <= disk.MAX_BYTES
    assert hits(99) and hits(75) and not hits(1)
    assert all(path.exists() for path in others) and not abandoned.exists()


def test_threads_may_write_and_trim_at_once(folder, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 8 * len(CONTENT))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: hits(i // 8, CONTENT + bytes([i // 8])), range(200)))
    assert any(found) and not list(folder.glob("*.partial"))
