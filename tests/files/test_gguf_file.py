import os
import random
import struct

import gguf
import numpy as np
import pytest

import bitlane as bl
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import read_gguf, require_model

TENSORS = {f"t{index}": np.arange(3 * index + 3, dtype=np.float32).reshape(3, -1) for index in range(5)}


def write(path, tensors=TENSORS, *, alignment=None, edit=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, options.pop("arch", "llama"), **options)
    writer.add_array("words", ["a", "", "日本"])
    if alignment:
        writer.add_custom_alignment(alignment)
    edit(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def patch(path, layout, *values, after=b"GGUF", skip=0):
    """Overwrite the numbers that lie `skip` bytes behind the text `after`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(after) + len(after) + skip, *values)
    path.write_bytes(data)
    return path


def assert_clean(file):
    assert file.metadata["words"] == ["a", "", "日本"]
    assert file.stored.keys() == TENSORS.keys()
    for name, values in TENSORS.items():
        assert (file.stored[name].type, file.stored[name].shape) == ("F32", values.shape)
        np.testing.assert_array_equal(file.stored[name].blocks.view(np.float32), values)


def refusal(path):
    with pytest.raises(BitlaneError) as caught:
        require_model(read_gguf(path))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def shards(path):
    write(path, split_max_tensors=2)
    return sorted(path.parent.glob("model-0000?-of-00003.gguf"))


def test_agrees_with_the_gguf_package(llama):
    ours = read_gguf(llama.path.with_name("qwen35-mixed.gguf"))
    theirs = gguf.GGUFReader(ours.path)
    require_model(ours)
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
    }
    assert list(ours.stored) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        stored = ours.stored[tensor.name]
        assert (stored.type, stored.shape) == (tensor.tensor_type.name, tuple(tensor.shape[::-1]))
        np.testing.assert_array_equal(stored.blocks, tensor.data.view(np.uint8))


def test_blocks_are_read_only_and_outlive_release(llama):
    for stored in llama.stored.values():
        before = stored.blocks.tobytes()
        stored.release()
        assert stored.blocks.tobytes() == before
        assert not stored.blocks.flags.writeable


@pytest.mark.parametrize("alignment", [1, 8, 64, 8192])
def test_any_alignment(path, alignment):
    assert_clean(read_gguf(write(path, alignment=alignment)))


def test_version_2(path):
    assert_clean(read_gguf(patch(write(path), "<I", 2)))


def test_data_in_another_order_than_the_records(path):
    write(path, {"first": np.float32([1]), "second": np.float32([2])})
    patch(path, "<Q", 32, after=b"first", skip=16)
    stored = read_gguf(patch(path, "<Q", 0, after=b"second", skip=16)).stored
    assert [stored[name].blocks.view(np.float32).item() for name in ("first", "second")] == [2, 1]


@pytest.mark.parametrize("kind", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_of_any_width(path, kind):
    value = read_gguf(write(path, edit=lambda writer: getattr(writer, f"add_{kind}")("n", 77))).metadata["n"]
    assert (type(value), value) == (int, 77)


def test_awkward_paths(tmp_path, monkeypatch):
    write(tmp_path / "mon modèle 模型.gguf").chmod(0o444)
    (tmp_path / "~link.gguf").symlink_to("mon modèle 模型.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert_clean(read_gguf("~/mon modèle 模型.gguf"))
    assert_clean(read_gguf("~link.gguf"))


@pytest.mark.parametrize("given", range(3))
def test_any_shard_opens_the_model(shards, given):
    file = read_gguf(shards[given])
    assert_clean(file)
    assert file.path == shards[0]


def test_a_link_to_a_shard(shards, path):
    path.symlink_to(shards[1])
    assert_clean(read_gguf(path))


def test_shards_that_are_links_to_blobs(shards):
    for index, shard in enumerate(shards):
        shard.symlink_to(shard.rename(shard.with_name(f"blob{index}")))
    assert_clean(read_gguf(shards[2]))


def test_faults_of_shards(shards, path):
    patch(shards[2], "<i", 9, after=b"split.tensors.count", skip=4)
    assert "do not belong together" in refusal(shards[0])
    shards[1].write_bytes(shards[2].read_bytes())
    assert "is not shard 2 of 3" in refusal(shards[0])
    shards[1].unlink()
    assert f"{shards[1]} is missing" in refusal(shards[0])
    assert "renamed" in refusal(shards[0].rename(path))


def test_truncation_says_how_much_is_missing(path, llama):
    whole = llama.path.read_bytes()
    path.write_bytes(whole[:-12345])
    assert f"12,345 of its {len(whole):,} bytes are missing" in refusal(path)
    for length in (2, 10, 3000):
        path.write_bytes(whole[:length])
        assert f"ends inside its header, after {length:,} bytes" in refusal(path)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML page"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (bytes(100), "not a GGUF"),
        (b"GGUF\1\0\0\0", "version 1"),
    ],
    ids=["empty", "lfs", "html", "ggml", "zeros", "version-1"],
)
def test_files_that_are_something_else(path, contents, cause):
    path.write_bytes(contents)
    assert cause in refusal(path)


def test_paths_that_are_no_file(path):
    assert "No such file" in refusal(path)
    assert "is a folder" in refusal(path.parent)
    assert "expected a path" in refusal(3)
    os.mkfifo(path)
    assert "not a regular file" in refusal(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"arch": "clip"}, "projector"),
        ({"edit": lambda writer: writer.add_type("adapter")}, "adapter"),
        ({"edit": lambda writer: writer.add_type("imatrix")}, "importance matrix"),
        ({"tensors": {}}, "vocabulary with no weights"),
        ({"edit": lambda writer: writer.add_uint32("general.alignment", 0)}, "general.alignment is 0"),
        ({"edit": lambda writer: writer.add_array("nest", [[1]])}, "nested arrays"),
    ],
)
def test_gguf_files_that_are_no_usable_model(path, options, cause):
    assert cause in refusal(write(path, **options))


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "cause"),
    [
        (b"GGUF", 4, "<Q", 2**60, "tensors, and the limit is 65,536"),
        (b"GGUF", 12, "<Q", 2**60, "keys, and the limit is 65,536"),
        (b"words", 0, "<I", 99, "unknown type 99"),
        (b"words", 8, "<Q", 2**40, "array items, and the limit is 2,097,152"),
        (b"words", 16, "<Q", 2**63, "its header takes"),
        (b"t4", 0, "<I", 5, "5 dimensions"),
        (b"t4", 4, "<Q", 2**62, "impossible in F32"),
        (b"t4", 20, "<I", 8, "impossible in Q8_0"),
        (b"t4", 20, "<I", 999, "unknown type 999"),
        (b"t4", 24, "<Q", 2**40, "truncated"),
        (b"t4", 24, "<Q", 161, "not aligned"),
        (b"t4", 24, "<Q", 0, "overlap"),
        (b"t4", -1, "c", b"3", "'t3' comes twice"),
    ],
)
def test_numbers_that_cannot_be_right(path, after, skip, layout, value, cause):
    assert cause in refusal(patch(write(path), layout, value, after=after, skip=skip))


def test_fuzzed_headers_open_or_are_refused(shards):
    clean, rng, refused = shards[0].read_bytes(), random.Random(0), 0
    for _ in range(1500):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + 1] = rng.choice(
                [b"\0", b"\xff", b"\xff" * 8, b"", bytes([rng.randrange(13)]), rng.randbytes(1)]
            )
        shards[0].unlink()
        shards[0].write_bytes(data)
        try:
            file = read_gguf(shards[0])
        except BitlaneError as error:
            assert "\n" not in str(error)
            refused += 1
        else:
            assert all(stored.blocks.size < len(data) for stored in file.stored.values())
    assert 500 < refused < 1500


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 10), lambda path: write(path, alignment=64)])
def test_a_file_that_changes_after_opening_is_refused(path, change):
    file = read_gguf(write(path))
    packed = file.tensors["t1"].dequantize()
    change(path)
    for read in (file.tensors["t4"].dequantize, file.tensors["t4"].to_blocks, lambda: file.stored["t4"].blocks):
        with pytest.raises(BitlaneError, match="changed after it was opened"):
            read()
    np.testing.assert_array_equal(file.tensors["t1"].dequantize(), packed)


def test_a_file_that_is_replaced_stays_readable(path):
    file = read_gguf(write(path))
    write(path.with_name("new"), {}).replace(path)
    assert_clean(file)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_loaded_model_does_without_its_file(data, path, device):
    path.write_bytes((data / "qwen35-mixed.gguf").read_bytes())
    model = bl.load(path, device=device, context=64, threads=1)
    expected = model.logits([1, 2, 3])
    os.truncate(path, 0)
    np.testing.assert_array_equal(model.logits([1, 2, 3]), expected)


@pytest.mark.parametrize("name", ["a\0.gguf", "~\0/a.gguf", "\ud800.gguf"])
def test_a_path_that_cannot_be_one(name):
    assert "which no path can" in refusal(name)


@pytest.mark.parametrize(
    ("arch", "tensor"), [("dflash", "blk.0.attn_q.weight"), ("qwen35", "blk.4.nextn.enorm.weight")]
)
def test_a_drafter_is_no_model(path, arch, tensor):
    assert "a drafter" in refusal(write(path, {tensor: TENSORS["t0"]}, arch=arch))
