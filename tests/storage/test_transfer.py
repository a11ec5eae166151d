"""Large parallel I/O, with blocks made small so that small arrays have many."""

import errno
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcckpt.storage import checksums, transfer
from hpcckpt.storage.array_files import ArrayTransfer
from hpcckpt.storage.boxes import extent, whole, within
from hpcckpt.storage.chunks import Chunk, coalesce, copying_tasks
from hpcckpt.storage.memory import PAGE, allocate, packed
from hpcckpt.storage.segments import StoredBox
from hpcckpt.storage.transfer import IoOptions

SMALL_BLOCKS = IoOptions(block=2 * PAGE)


def empty(shape, misalignment):
    count = int(np.prod(shape))
    return allocate(4 * (count + misalignment)).view(np.uint32)[misalignment:].reshape(shape)


def round_trip(shape, box, misalignment=0, options=SMALL_BLOCKS):
    data, path = empty(shape, misalignment), Path(tempfile.mkdtemp(dir="."), "file")
    data[...] = np.arange(1, data.size + 1).reshape(shape)
    (_, offset), size = packed([3, data.nbytes])
    writing, target, first = ArrayTransfer(options), empty(extent(box), misalignment), allocate(3)
    writing.write(path, [np.ones(3, np.uint8), data])
    ArrayTransfer(options).read(
        [
            (StoredBox(path, size, offset, whole(shape)), box, target),
            (StoredBox(path, size, 0, whole([3])), whole([3]), first),
        ]
    )
    assert path.read_bytes()[offset:] == data.tobytes()
    assert np.array_equal(target, data[within(box, whole(shape))]) and first.tolist() == [1, 1, 1]
    return writing


@settings(max_examples=50)
@given(st.lists(st.integers(1, 50), max_size=3), st.integers(0, 1), st.data())
def test_any_box_of_any_array_at_any_alignment(shape, misalignment, data):
    starts = [data.draw(st.integers(0, length - 1)) for length in shape]
    box = tuple((n, data.draw(st.integers(n + 1, m))) for n, m in zip(starts, shape, strict=True))
    options = IoOptions(
        block=data.draw(st.sampled_from([2, 512])) * PAGE, buffered=data.draw(st.booleans())
    )
    for part in (box, whole(shape)):
        written = round_trip(shape, part, misalignment, options)
        assert written.direct_bytes == (0 if options.buffered else written.bytes)


@pytest.mark.parametrize("most", [PAGE, 1000])  # The second leaves O_DIRECT unaligned.
def test_short_reads_and_writes(monkeypatch, most):
    pwritev, preadv = os.pwritev, os.preadv

    def short(real, descriptor, buffers, offset):
        return min(real(descriptor, buffers, offset), most)

    monkeypatch.setattr(os, "pwritev", lambda *args: short(pwritev, *args))
    monkeypatch.setattr(os, "preadv", lambda *args: short(preadv, *args))
    assert round_trip((9001,), ((0, 9001),)).bytes == 4 * 9001 + 3


@pytest.mark.parametrize("size", [0, 5, 5 * PAGE + 1])
def test_a_file_of_the_wrong_size_is_an_error(size):
    Path("file").write_bytes(bytes(size))
    box = ((0, 5 * PAGE),)
    with pytest.raises(OSError, match=f"holds {size} bytes") as raised:
        ArrayTransfer().read([(StoredBox(Path("file"), 5 * PAGE, 0, box), box, allocate(5 * PAGE))])
    assert (raised.value.errno, raised.value.filename) == (errno.EIO, "file")


def test_nothing_is_overwritten():
    Path("file").write_text("mine")
    with pytest.raises(FileExistsError):
        ArrayTransfer().write(Path("file"), [allocate(1)])
    assert Path("file").read_text() == "mine"


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.integers(1, 40 * PAGE), st.integers(0, PAGE)), min_size=1), st.booleans()
)
def test_appended_chunks_of_any_length_and_address(monkeypatch, spans, summed):
    monkeypatch.setattr(checksums, "block_bytes", lambda _: 3 * PAGE)
    path, size, stored = Path(tempfile.mkdtemp(dir="."), "file"), 0, {}
    transfer = ArrayTransfer(IoOptions(block=8 * PAGE))
    for batch in (spans[:2], spans[2:8]):
        arrays = [allocate(length + skipped)[skipped:] for length, skipped in batch]
        for array in arrays:
            array[:] = np.random.default_rng(array.size).integers(0, 256, array.size)
        offsets, size = transfer.append(path, size, arrays, summed)
        for array, at in zip(arrays, offsets, strict=True):
            stored[Chunk(path, at, array.size, "key", whole(array.shape), 3 * PAGE * summed)] = (
                array
            )
    transfer.sync({path: size})
    assert transfer.direct_bytes == transfer.bytes == sum(chunk.nbytes for chunk in stored)
    assert path.stat().st_size == size

    for coalesced in coalesce(stored, 60 * PAGE):
        memory = allocate(coalesced.nbytes)
        transfer.run(coalesced.tasks(memory, transfer))
        for chunk in coalesced.chunks:
            assert np.array_equal(
                memory[chunk.offset - coalesced.offset :][: chunk.nbytes], stored[chunk]
            )
    for chunk, array in stored.items():
        for start, stop in ((0, array.size), (array.size // 3, array.size // 2 + 1)):
            target = allocate(stop - start)
            transfer.run(copying_tasks(chunk, ((start, stop),), target, transfer))
            assert np.array_equal(target, array[start:stop])


@pytest.mark.parametrize("length", [100, 17 * PAGE])
def test_more_chunks_than_a_call_takes_buffers(length):
    arrays = [np.full(length, number % 251, np.uint8) for number in range(1500)]
    offsets, _ = ArrayTransfer(IoOptions(block=2**30)).append(Path("file"), 0, arrays, True)
    content = Path("file").read_bytes()
    assert [content[at : at + length] for at in offsets] == [array.tobytes() for array in arrays]


def refusing(monkeypatch, is_refused):
    """A direct write fails as it does on memory that Linux cannot pin. Returns the refusals."""
    pwritev, refused = os.pwritev, []

    def write(descriptor, buffers, offset):
        if any(is_refused(np.asarray(buffer)) for buffer in buffers):
            refused.append(offset)
            raise OSError(errno.EFAULT, "Bad address")
        return pwritev(descriptor, buffers, offset)

    monkeypatch.setattr(os, "pwritev", write)
    return refused


@pytest.mark.parametrize("appends", [False, True])
def test_memory_that_o_direct_refuses_goes_through_a_copy_and_stays_direct(monkeypatch, appends):
    pinned = allocate(40 * PAGE + 5)
    pinned[:] = np.arange(pinned.size) % 251
    refused = refusing(monkeypatch, lambda buffer: np.may_share_memory(buffer, pinned))
    transfer = ArrayTransfer(SMALL_BLOCKS._replace(threads=1, insist_on_direct=True))
    if appends:
        transfer.append(Path("file"), 0, [pinned], checksums=True)
    else:
        transfer.write(Path("file"), [pinned])
    assert Path("file").read_bytes()[: pinned.size] == pinned.tobytes()
    assert len(refused) == 1 and transfer.direct_bytes == transfer.bytes == pinned.size


def test_a_copy_that_is_refused_too_is_an_error(monkeypatch):
    refusing(monkeypatch, lambda _: True)
    with pytest.raises(OSError, match=r"Bad address.*file"):
        ArrayTransfer().write(Path("file"), [allocate(PAGE)])


def test_no_space_is_allocated_past_a_files_final_size(monkeypatch):
    """Under a progressive layout of Lustre's, the file would keep that size."""
    ends = []
    libc = SimpleNamespace(fallocate=lambda _, __, at, size: ends.append(at.value + size.value))
    monkeypatch.setattr(transfer, "_libc", libc)
    ArrayTransfer(IoOptions(block=2**16)).write(Path("file"), [np.ones(2**17 + 64, np.uint8)])
    assert ends == [2**17] and Path("file").stat().st_size == 2**17 + 64
