"""What a vocabulary's special tokens do: which ones end a reply, and which ones a reader must see."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gguf import TokenType

from bitlane.text.tokens import TokenList

TEMPLATE_KEY = "tokenizer.chat_template"

# Files often name one of these as their end token, while the model ends its turn with another.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "<EOT>", "_<EOT>", "▁<EOT>", "[EOT]", "[EOS]"),
    *("<eos>", "[e~["),
)
# These end a reply unless the file has them as ordinary text: </s> is also HTML. The others end a file of code.
END_TOKENS_IF_SPECIAL = (
    *("</s>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>"),
    *("<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>"),
)
END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Some files mark these as control tokens, but readers must see them, and chat templates look for them.
THINKING_TAGS = ("<think>", "</think>")

# Tags that a model writes although its template may not: LFM2's drops old calls, and most drop old thoughts.
_REPLY_TAG = re.compile(r"tool.?call|python_tag|^\[/?THINK]$|^<\|(channel|message|constrain)\|>$", re.IGNORECASE)
_STATEMENT = re.compile(r"\{%[-+]?\s*(\w+)\b((?:[^%]|(?<!\{)%(?!\}))*)%\}")
_NEGATION = re.compile(r"^\s*not\b|!=")
_CONSTANT = re.compile(r"""\s*(?P<name>\w+)\s*=\s*['"](?P<value>[^'"]{1,64})['"][\s+-]*""")

# Keys of our own, for what GGUF has none: the tokens that swallow the white space before them, and after them.
STRIPS_BEFORE_KEY, STRIPS_AFTER_KEY = "lstrip_token_ids", "rstrip_token_ids"


@dataclass(frozen=True)
class Markers:
    """Sets of ids."""

    ends: frozenset[int]
    control: frozenset[int]  # a message cannot write these
    reply_tags: frozenset[int]  # the control tokens that print, such as those around a tool call
    user_defined: frozenset[int]  # print, and are tokens in any text
    unused: frozenset[int]
    strip_before: frozenset[int]
    strip_after: frozenset[int]

    @classmethod
    def read(cls, tokens: TokenList, metadata: Mapping[str, Any]) -> Self:
        normal = TokenType.NORMAL
        types = {id: type for id, type in enumerate(tokens.types) if type != normal}
        named_ends = _named_ends(tokens, metadata)
        types |= {id: TokenType.USER_DEFINED for id in tokens.named(*THINKING_TAGS) if id in types}
        types |= dict.fromkeys(named_ends, TokenType.CONTROL)

        def of_type(*wanted: TokenType) -> frozenset[int]:
            return frozenset(id for id, type in types.items() if type in wanted)

        declared_ends = {id for key in END_KEYS if (id := tokens.declared(key)) is not None}
        ends = frozenset(named_ends | declared_ends | tokens.listed("eos_token_ids"))  # the list is Ollama's key
        control, user_defined = of_type(TokenType.CONTROL, TokenType.UNKNOWN), of_type(TokenType.USER_DEFINED)
        strip_after = tokens.listed(STRIPS_AFTER_KEY)
        if re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE):  # its files have no key for this
            strip_after |= (control | user_defined) - tokens.named("<unk>", "<s>", "<|endoftext|>")
        in_calls, elsewhere = _template_text(metadata)
        reply_tags = frozenset(
            id
            for id in control - ends
            if _REPLY_TAG.search(token := tokens.spellings[id]) or (token in in_calls and token not in elsewhere)
        )
        strip_before = tokens.listed(STRIPS_BEFORE_KEY)
        return cls(ends, control, reply_tags, user_defined, of_type(TokenType.UNUSED), strip_before, strip_after)


def _named_ends(tokens: TokenList, metadata: Mapping[str, Any]) -> frozenset[int]:
    special = (TokenType.CONTROL, TokenType.USER_DEFINED)
    ends = tokens.named(*END_TOKENS) | {
        id
        for id in tokens.named(*END_TOKENS_IF_SPECIAL)
        if tokens.types[id] in special or id == tokens.default_ids.get("eos")
    }
    if tokens.named("<eos>", "<|plamo:eos|>"):  # Gemma and PLaMo have HTML's tags as user-defined tokens
        ends -= {id for id in tokens.named("</s>") if tokens.types[id] != TokenType.CONTROL}
    if tokens.named("<|call|>", "<|calls|>") and tokens.named("<|return|>", "<|flush|>"):
        ends -= tokens.named("<|end|>")  # there it ends one part of a reply
    if metadata.get("tokenizer.ggml.pre") == "flint":
        ends |= tokens.named("<|user|>", "<|observation|>")
    return ends


def _template_text(metadata: Mapping[str, Any]) -> tuple[str, str]:
    """What the chat templates write inside blocks about tool calls, and what they write with no thought of tools."""
    in_calls, elsewhere = list[str](), list[str]()
    for source in (value for key, value in metadata.items() if key.startswith(TEMPLATE_KEY) and isinstance(value, str)):
        parts = _STATEMENT.split(source)  # text, and then a keyword, its expression and more text, again and again
        blocks = [""]  # for each open block: "call", "tool" or "", whichever it or a block around it is about
        constants: dict[str, str] = {}
        for keyword, expression, text in zip(["", *parts[1::3]], ["", *parts[2::3]], parts[::3], strict=True):
            if keyword in ("elif", "else", "endif", "endfor", "endmacro") and len(blocks) > 1:
                blocks.pop()
            if keyword in ("if", "elif", "else", "for", "macro"):
                topics = blocks[-1] + ("" if _NEGATION.search(expression) else expression)
                blocks.append(next((topic for topic in ("call", "tool") if topic in topics), ""))
            if keyword == "set" and not blocks[-1] and (constant := _CONSTANT.fullmatch(expression)):
                constants[constant["name"]], expression = constant["value"], ""
            names = dict.fromkeys(re.findall(r"\w+", expression + text))
            written = " ".join([expression, text, *(constants[name] for name in names if name in constants)])
            if blocks[-1] != "tool":
                (in_calls if blocks[-1] else elsewhere).append(written)
    return "\n".join(in_calls), "\n".join(elsewhere)
