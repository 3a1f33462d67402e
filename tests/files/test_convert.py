import errno

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from bitlane.errors import BitlaneError
from bitlane.files.convert import convert
from bitlane.files.gguf_file import read_gguf
from bitlane.text.tokenizer import Tokenizer as GgufTokenizer

SAMPLE = "the cat's 12345 mats, é😀\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.gguf"


def converted(folder, out, type="F16"):
    convert(folder, out, type)
    return read_gguf(out)


def values(stored):
    return gguf.dequantize(stored.blocks, gguf.GGMLQuantizationType[stored.type])


@pytest.mark.parametrize("shards", [1, 3])
def test_f16_is_what_llama_cpp_writes(checkpoint, out, llama, shards):
    file = converted(checkpoint.save(shards), out)
    assert file.stored.keys() == llama.stored.keys()
    for name, expected in llama.stored.items():
        assert file.stored[name].type == expected.type
        np.testing.assert_array_equal(file.stored[name].blocks, expected.blocks)
    expected = {key: value for key, value in llama.metadata.items() if key.startswith("llama.")}
    assert expected.items() <= file.metadata.items()


@pytest.mark.parametrize(("type", "bound"), [("Q8_0", 1e-4), ("q4_0", 1.5e-2)])
def test_quantizes_bfloat16(checkpoint, out, llama, type, bound):
    for name, stored in converted(checkpoint.save(dtype=bfloat16), out, type).stored.items():
        assert stored.type == ("F32" if "norm" in name else type.upper() if "blk" in name else "Q8_0")
        expected = values(llama.stored[name])
        assert np.square(values(stored) - expected).sum() < bound * np.square(expected).sum()


def test_rows_that_blocks_do_not_divide_stay_f16(checkpoint, out):
    checkpoint.config["intermediate_size"] = 80
    for name, tensor in checkpoint.tensors.items():
        if "mlp" in name:
            checkpoint.tensors[name] = tensor[:80, :80]
    stored = converted(checkpoint.save(), out, "Q4_0").stored
    assert (stored["blk.0.ffn_up.weight"].type, stored["blk.0.ffn_down.weight"].type) == ("Q4_0", "F16")


def test_tied_output_is_left_out(checkpoint, out):
    checkpoint.config["tie_word_embeddings"] = True
    assert "output.weight" not in converted(checkpoint.save(), out).stored


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling_becomes_frequency_factors(checkpoint, out, key):
    checkpoint.config[key] = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    (checkpoint.config if key == "rope_scaling" else checkpoint.config[key])["rope_theta"] = 500000
    file = converted(checkpoint.save(), out)
    # Only pair 8, with a wavelength of 4,443, lies between 8192 / 4 and 8192.
    blend = (8192 / (2 * np.pi * 500000**0.5) - 1) / 3
    expected = [1] * 8 + [1 / ((1 - blend) / 8 + blend)] + [8] * 7
    np.testing.assert_allclose(values(file.stored["rope_freqs.weight"]), expected, rtol=1e-6)
    assert file.metadata["llama.rope.freq_base"] == 500000


def test_byte_level_vocabulary(checkpoint, out):
    digits = pre_tokenizers.Digits(individual_digits=True)
    checkpoint.tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, checkpoint.tokenizer.pre_tokenizer])
    metadata = converted(checkpoint.save(), out).metadata
    tokenizer = GgufTokenizer.from_metadata(metadata)
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.chat_template"]) == (
        "smollm",
        "{{ messages }}",
    )
    assert (len(tokenizer), tokenizer.bos_id, tokenizer.end_ids) == (320, 0, {1})
    assert tokenizer.encode(SAMPLE + "</s>") == checkpoint.tokenizer.encode(SAMPLE + "</s>").ids


def test_sentencepiece_vocabulary(checkpoint, out):
    merges = [("a", "t"), ("c", "a"), ("▁", "c"), ("▁c", "at")]
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁cat", *map("".join, merges)]
    source = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges, byte_fallback=True))
    source.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    source.add_special_tokens(tokens[:2])
    checkpoint.tokenizer = source
    tokenizer = GgufTokenizer.from_metadata(converted(checkpoint.save(), out).metadata)
    assert tokenizer.encode(SAMPLE) == source.encode(SAMPLE).ids


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda c: c.config.update(model_type="gpt2"), "model_type is 'gpt2'"),
        (lambda c: c.config.update(rope_scaling={"type": "yarn"}), "rope_type is 'yarn'"),
        (lambda c: c.config.pop("hidden_size"), "config.json: it lacks 'hidden_size'"),
        (lambda c: c.config.update(vocab_size=999), r"shape \(999, 64\)"),
        (lambda c: c.tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda c: c.tensors.update({"q_proj.bias": np.ones(3)}), "biases"),
        (
            lambda c: setattr(c.tokenizer, "pre_tokenizer", pre_tokenizers.Split(Regex("x"), "isolated")),
            "unknown pre-tokenizer",
        ),
    ],
)
def test_checkpoints_that_cannot_be_converted(checkpoint, out, spoil, cause):
    spoil(checkpoint)
    with pytest.raises(BitlaneError, match=cause):
        convert(checkpoint.save(), out, "F16")
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_truncated_file_is_named(checkpoint, out, name):
    path = checkpoint.save() / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(BitlaneError, match=f"cannot read .*/{name}"):
        convert(checkpoint.folder, out, "F16")


def test_bad_arguments(checkpoint, out):
    folder = checkpoint.save()
    for arguments, cause in [
        ((folder, out, "Q4_K"), "choose one of F16, Q8_0, Q4_0"),
        ((folder, folder / "model.safetensors", "F16"), "ends in .gguf"),
        ((folder / "config.json", out, "F16"), "is not a folder"),
        ((folder, folder / "config.json" / "x.gguf", "F16"), "cannot write"),
    ]:
        with pytest.raises(BitlaneError, match=cause):
            convert(*arguments)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), BitlaneError)],
)
def test_an_interruption_keeps_the_old_file(checkpoint, out, monkeypatch, fault, raised):
    def fail(*_):
        raise fault

    out.parent.mkdir()
    out.write_bytes(b"old")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(raised):
        convert(checkpoint.save(), out, "F16")
    assert {path.name: path.read_bytes() for path in out.parent.iterdir()} == {out.name: b"old"}
