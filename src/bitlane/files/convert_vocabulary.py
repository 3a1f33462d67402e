"""Carry a checkpoint's tokenizer, end tokens and chat templates over into GGUF metadata, as transformers reads them."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from bitlane.files.checkpoint import cannot_convert, optional_json, reading
from bitlane.files.pre_tokenizers import DIGIT, GPT2_WORD, PRE_TOKENIZERS

Json = dict[str, Any]

TEMPLATE_FOLDER = "additional_chat_templates"
# All that is read here beside tokenizer.json and config.json.
OPTIONAL_FILES = re.compile(
    rf"(tokenizer_config|special_tokens_map|generation_config|chat_template)\.json"
    rf"|(chat_template|{TEMPLATE_FOLDER}/[^/]+)\.jinja"
)
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """With exactly `size` tokens, one for each row of the embedding."""
    settings = optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the map is the older file, and counts only beside older settings
        settings |= optional_json(folder / "special_tokens_map.json")
    with reading(folder / "tokenizer_config.json"):
        added = {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
        roles = {role: _spelling(settings.get(f"{role}_token")) for role in ("bos", "eos", "unk", "pad")}
        further = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", ())
        special = {
            roles["bos"],
            roles["eos"],
            *map(_spelling, further.values() if isinstance(further, dict) else further),
        }
        if templates := _templates(folder, settings):
            writer.add_chat_template(templates)
    with reading(folder / "tokenizer.json") as path:
        tokenizer = json.loads(path.read_bytes())
        added = {token["id"]: token for token in tokenizer.get("added_tokens", ())} | added
        # The settings make a token special by naming it, even where tokenizer.json has it as an ordinary one.
        ids = tokenizer["model"]["vocab"] if tokenizer["model"]["type"] == "BPE" else {}
        added = {ids[token]: {"content": token} for token in special if token in ids} | added
        added |= {id: token | {"special": True} for id, token in added.items() if token["content"] in special}
        tokens = _add_tokens(writer, tokenizer, added, size)
        opening = _opening_token(tokenizer)
    writer.add_add_bos_token(opening is not None)
    roles["bos"] = opening or roles["bos"]
    _add_roles(writer, folder, {role: tokens.index(token) for role, token in roles.items() if token in tokens}, size)


def _add_tokens(writer: gguf.GGUFWriter, tokenizer: Json, added: dict[int, Json], size: int) -> tuple[str, ...]:
    model, cuts = tokenizer["model"], _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    if model["type"] != "BPE":
        raise cannot_convert(f"a {model['type']} tokenizer, only BPE")
    sentencepiece = model.get("byte_fallback") and all(step["type"] != "ByteLevel" for step in cuts)
    for option in ("continuing_subword_prefix", "end_of_word_suffix", *["ignore_merges"] * bool(sentencepiece)):
        if model.get(option):
            raise cannot_convert(f"a tokenizer with {option}")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]

    entries = {id: (token, TokenType.NORMAL) for token, id in model["vocab"].items()}
    if sentencepiece:
        entries |= {id: (token, TokenType.BYTE) for token, id in model["vocab"].items() if _BYTE_TOKEN.fullmatch(token)}
    for id, token in added.items():
        if token.get("single_word"):
            raise cannot_convert(f"the token {token['content']!r}, which matches only as a single word")
        entries[id] = token["content"], TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
    tokens, types = zip(*(entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)), strict=True)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for side in ("lstrip", "rstrip"):
        writer.add_array(f"tokenizer.ggml.{side}_token_ids", [id for id, token in added.items() if token.get(side)])

    normalizers = _steps(tokenizer, "normalizer", "normalizers")
    if normalizers[:1] == [{"type": "NFC"}]:
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        del normalizers[0]
    if sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, merges))
        _add_spacing(writer, normalizers + cuts, merges)
    elif normalizers:
        raise cannot_convert(f"the normalizer {json.dumps(normalizers):.200}")
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(cuts, bool(model.get("ignore_merges"))))
        writer.add_token_merges(merges)
    return tuple(tokens)


def _add_roles(writer: gguf.GGUFWriter, folder: Path, ids: dict[str, int], size: int) -> None:
    """`ids` are the tokenizer's own. A reply also ends wherever `generate` of transformers would end it."""
    ends: list[int] = []
    for name in ("generation_config.json", "config.json"):
        config = optional_json(folder / name)
        for role in ("bos", "eos", "pad"):
            given = config.get(f"{role}_token_id")
            listed = [
                id for id in (given if isinstance(given, list) else [given]) if type(id) is int and 0 <= id < size
            ]
            if listed:
                ids.setdefault(role, listed[0])
            if role == "eos":
                ends = ends or listed
    others = [id for id in dict.fromkeys(ends) if id != ids["eos"]]
    # llama.cpp knows only these two keys for further ends; the list is Ollama's.
    for role, id in (ids | dict(zip(("eot", "eom"), others, strict=False))).items():
        getattr(writer, f"add_{role}_token_id")(id)
    if others:
        writer.add_array("tokenizer.ggml.eos_token_ids", [ids["eos"], *others])


def _templates(folder: Path, settings: Json) -> Any:
    """Files of their own win over the settings."""
    paths = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    named = []
    for name, path in (paths | {"default": folder / "chat_template.jinja"}).items():
        if path.exists():
            with reading(path):
                named.append({"name": name, "template": path.read_text("utf-8-sig")})
    given = named or settings.get("chat_template") or optional_json(folder / "chat_template.json").get("chat_template")
    return [{"name": name, "template": text} for name, text in given.items()] if isinstance(given, dict) else given


def _spelling(token: Json | str | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _opening_token(tokenizer: Json) -> str | None:
    """The one that is put before every text."""
    opening = []
    for step in _steps(tokenizer, "post_processor", "processors"):
        if "cls" in step:
            opening.append(step["cls"][0])
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                break
            opening += step["special_tokens"][piece["SpecialToken"]["id"]]["tokens"]
    if len(opening) > 1:
        raise cannot_convert(f"a tokenizer that opens every text with several tokens, {opening}")
    return opening[0] if opening else None


def _scores(tokens: tuple[str, ...], merges: list[str]) -> list[float]:
    """SentencePiece builds the best-scoring token first, so the earlier its merge, the higher its score."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _steps(tokenizer: Json, stage: str, sequence_key: str) -> list[Json]:
    step = tokenizer.get(stage)
    if step and step["type"] == "Sequence":
        return [leaf for inner in step[sequence_key] for leaf in _steps({stage: inner}, stage, sequence_key)]
    return [step] if step else []


def _add_spacing(writer: gguf.GGUFWriter, steps: list[Json], merges: list[str]) -> None:
    """SentencePiece marks each space, and may put one before the text."""
    marking = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    match [step for step in steps if step != marking]:
        case [] if steps:
            writer.add_add_space_prefix(False)
        case [{"type": "Prepend", "prepend": prefix}] if prefix == SPACE and marking in steps:
            writer.add_add_space_prefix(True)
        case [{"type": "Metaspace", "replacement": mark} as step] if mark == SPACE:
            # A cut before each space changes nothing if no merge reaches across one.
            if step.get("split", True) and any(f" {SPACE}" in merge for merge in merges):
                raise cannot_convert("a Metaspace pre-tokenizer that splits what its merges would join")
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            writer.add_add_space_prefix(scheme != "never")
            writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", scheme)
        case _:
            raise cannot_convert(f"the normalizer and pre-tokenizer {json.dumps(steps):.200}")


def _pre_tokenizer_name(steps: list[Json], whole_words: bool) -> str:
    patterns: list[str | None] = []
    for step in steps:
        match step:
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                patterns += [GPT2_WORD] if step.get("use_regex", True) else []
            case _:
                patterns.append(None)
    if steps and steps[-1]["type"] == "ByteLevel":
        for name, known in PRE_TOKENIZERS.items():
            if (known.patterns, known.whole_words, known.dropped) == (tuple(patterns), whole_words, ""):
                return name
    raise cannot_convert(f"the unknown pre-tokenizer {json.dumps(steps):.400}")
