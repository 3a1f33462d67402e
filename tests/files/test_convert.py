import errno
import json
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from bitlane.errors import BitlaneError
from bitlane.files.convert import convert
from bitlane.files.gguf_file import read_gguf
from bitlane.text.defaults import sampling_defaults
from bitlane.text.tokenizer import Tokenizer as GgufTokenizer

SAMPLE = "the cat's 12345 mats, é😀\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.gguf"


def converted(folder, out, type="F16"):
    convert(folder, out, type, force=True)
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


@pytest.mark.parametrize("dropped", ["", "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_output_is_left_out(checkpoint, out, llama, dropped):
    checkpoint.config["tie_word_embeddings"] = True
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    checkpoint.tensors.pop(dropped, None)
    stored = converted(checkpoint.save(), out).stored
    assert "output.weight" not in stored
    np.testing.assert_array_equal(stored["token_embd.weight"].blocks, llama.stored["token_embd.weight"].blocks)


def test_a_head_that_differs_is_kept_although_it_is_said_to_be_tied(checkpoint, out, llama):
    checkpoint.config["tie_word_embeddings"] = True
    head = converted(checkpoint.save(), out).stored["output.weight"]
    np.testing.assert_array_equal(head.blocks, llama.stored["output.weight"].blocks)


@pytest.mark.parametrize(
    ("outlier", "type", "cause"),
    [
        (1e5, "F16", "Q8_0"),
        (-1e6, "Q4_0", "Q8_0"),
        (1e8, "Q8_0", "BF16"),
        (np.nan, "Q8_0", "NaN"),
        (np.inf, "F16", "NaN"),
    ],
)
def test_nothing_infinite_is_written(checkpoint, out, outlier, type, cause):
    name = "model.layers.2.mlp.down_proj.weight"
    checkpoint.tensors[name] = checkpoint.tensors[name].copy()
    checkpoint.tensors[name][3, 40] = outlier
    with pytest.raises(BitlaneError, match=f"{name} .*{cause}"):
        convert(checkpoint.save(), out, type)
    if cause == "Q8_0":
        kept = values(converted(checkpoint.folder, out, cause).stored["blk.2.ffn_down.weight"])[3, 40]
        assert kept == pytest.approx(outlier, rel=0.01)


@pytest.mark.parametrize(
    ("in_generation_config", "ends"), [(None, {1, 7, 8}), ([3, 4, 5, 6], {1, 3, 4, 5, 6}), (9, {1, 9})]
)
def test_a_reply_ends_where_transformers_ends_it(checkpoint, out, in_generation_config, ends):
    checkpoint.config["eos_token_id"] = [7, 8]
    (checkpoint.save() / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
    tokenizer = GgufTokenizer.from_metadata(converted(checkpoint.folder, out).metadata)
    assert (tokenizer.eos_id, tokenizer.end_ids) == (1, ends)


def test_the_way_to_sample_is_kept(checkpoint, out):
    config = {"temperature": 0.6, "top_k": 20, "top_p": 1, "repetition_penalty": 1.1, "suppress_tokens": [5, 7]}
    (checkpoint.save() / "generation_config.json").write_text(json.dumps(config))
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 1, "repeat_penalty": 1.1, "suppressed": {5, 7}}
    assert sampling_defaults(converted(checkpoint.folder, out).metadata) == expected


@pytest.mark.parametrize("settings", [{"eos_token": "at"}, {"additional_special_tokens": ["at"]}])
def test_a_token_that_only_the_settings_make_special(checkpoint, out, settings):
    (checkpoint.save() / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = GgufTokenizer.from_metadata(converted(checkpoint.folder, out).metadata).encode(" cat")
    assert ids == [*checkpoint.tokenizer.encode(" c").ids, checkpoint.tokenizer.token_to_id("at")]


def test_the_single_file_wins_over_shards_left_beside_it(checkpoint, out):
    checkpoint.save(shards=2)
    checkpoint.tensors["model.norm.weight"] = np.full(64, 3)
    assert (values(converted(checkpoint.save(), out).stored["output_norm.weight"]) == 3).all()


@pytest.mark.parametrize("has_settings", [True, False])
def test_template_files_win(checkpoint, out, has_settings):
    folder = checkpoint.save()
    (folder / "chat_template.jinja").write_bytes("né\r\nw".encode("utf-8-sig"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    if not has_settings:
        (folder / "tokenizer_config.json").unlink()
    metadata = converted(folder, out).metadata
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("né\nw", "tools")


def test_normalizer_opening_token_and_stripping_are_kept(checkpoint, out):
    source = checkpoint.tokenizer
    source.normalizer = normalizers.Sequence([normalizers.NFC()])
    source.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    source.add_special_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    text = "cafe\N{COMBINING ACUTE ACCENT}  <l> the <r>\n cat"
    assert (
        GgufTokenizer.from_metadata(converted(checkpoint.save(), out).metadata).encode(text) == source.encode(text).ids
    )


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


@pytest.mark.parametrize("scheme", [None, "always", "first", "never"])
def test_sentencepiece_vocabulary(checkpoint, out, scheme):
    merges = [("a", "t"), ("c", "a"), ("▁", "c"), ("▁c", "at")]
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁cat", *map("".join, merges)]
    source = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges, byte_fallback=True))
    if scheme:
        source.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        source.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    source.add_special_tokens(tokens[:2])
    checkpoint.tokenizer = source
    tokenizer = GgufTokenizer.from_metadata(converted(checkpoint.save(), out).metadata)
    for text in (SAMPLE, "cat</s>cat", " cat</s> cat"):
        assert tokenizer.encode(text) == source.encode(text).ids


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda c: c.config.update(model_type="gpt2"), "model_type is 'gpt2'"),
        (lambda c: c.config.update(rope_scaling={"type": "yarn"}), "rope_type is 'yarn'"),
        (lambda c: c.config.pop("hidden_size"), "config.json: it lacks 'hidden_size'"),
        (lambda c: c.config.update(vocab_size=999), r"shape \(999, 64\)"),
        (lambda c: c.tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda c: c.tensors.update({"q_proj.bias": np.ones(3)}), "biases"),
        (lambda c: c.tensors.update({"model.layers.0.self_attn.q_norm.weight": np.ones(3)}), "q_norm"),
        (lambda c: c.config.update(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (lambda c: c.config.update(rms_norm_eps=float("nan")), "epsilon is nan"),
        (lambda c: setattr(c.tokenizer, "normalizer", normalizers.Lowercase()), "normalizer .*Lowercase"),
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
        convert(checkpoint.save(), out, "F16", force=True)
    assert {path.name: path.read_bytes() for path in out.parent.iterdir()} == {out.name: b"old"}


def test_only_force_overwrites(checkpoint, out):
    written = converted(checkpoint.save(), out).path.read_bytes()
    with pytest.raises(BitlaneError, match=r"exists.*--force"):
        convert(checkpoint.folder, out, "Q4_0")
    assert out.read_bytes() == written != converted(checkpoint.folder, out, "Q4_0").path.read_bytes()


def test_sigterm_leaves_no_file(checkpoint, out):
    script = (
        "import gguf, signal; from bitlane.cli import main;"
        "gguf.GGUFWriter.write_tensor_data = lambda *_: signal.raise_signal(signal.SIGTERM); main()"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, "convert", checkpoint.save(), out]).returncode == -signal.SIGTERM
    )
    assert not list(out.parent.iterdir())
