"""Carry a checkpoint's tokenizer.json, special tokens and chat template over into GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from bitlane.errors import BitlaneError
from bitlane.files.pre_tokenizers import DIGIT, GPT2_WORD, PRE_TOKENIZERS

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Add exactly `size` tokens, one for each row of the embedding."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise BitlaneError(f"cannot convert a {model['type']} tokenizer, only BPE; use a GGUF file instead")
    sentencepiece = bool(model.get("byte_fallback"))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]

    entries = {id: (token, TokenType.NORMAL) for token, id in model["vocab"].items()}
    if sentencepiece:
        entries |= {id: (token, TokenType.BYTE) for token, id in model["vocab"].items() if _BYTE_TOKEN.fullmatch(token)}
    for added in tokenizer.get("added_tokens", ()):
        entries[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    tokens, types = zip(*(entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)), strict=True)
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    if sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_prepends_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
        writer.add_token_merges(merges)


def add_special_tokens(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Add the roles of tokens, such as BOS and EOS, and the chat template."""
    special = gguf.SpecialVocab(folder, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _scores(tokens: tuple[str, ...], merges: list[str]) -> list[float]:
    """SentencePiece builds the best-scoring token first, so the earlier its merge, the higher its score."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _steps(tokenizer: dict[str, Any], stage: str, sequence_key: str) -> list[dict[str, Any]]:
    step = tokenizer.get(stage)
    return list(step.get(sequence_key, [step])) if step else []


def _prepends_space(tokenizer: dict[str, Any]) -> bool:
    steps = _steps(tokenizer, "normalizer", "normalizers") + _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    return any(step["type"] in ("Prepend", "Metaspace") and step.get("prepend_scheme") != "never" for step in steps)


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    patterns: list[str | None] = []
    for step in steps:
        match step:
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_WORD] if step.get("use_regex", True) else []
            case _:
                patterns.append(None)
    wanted = tuple(patterns), bool(tokenizer["model"].get("ignore_merges"))
    for name, known in PRE_TOKENIZERS.items():
        if (known.patterns, known.whole_words) == wanted:
            return name
    raise BitlaneError(f"cannot convert the unknown pre-tokenizer {json.dumps(steps)}; use a GGUF file instead")
