"""How each family of models writes thoughts and tool calls. A new family is a `Syntax` and a row in `syntax_of`."""

from bitlane.text.syntax.base import Syntax, Thought
from bitlane.text.syntax.gemma_calls import Gemma
from bitlane.text.syntax.harmony import Harmony
from bitlane.text.syntax.json_calls import Hermes, Llama3
from bitlane.text.syntax.mistral_calls import Mistral
from bitlane.text.syntax.python_calls import Pythonic
from bitlane.text.syntax.xml_calls import Xml

__all__ = ["Gemma", "Harmony", "Hermes", "Llama3", "Mistral", "Pythonic", "Syntax", "Thought", "Xml", "syntax_of"]


def syntax_of(template: str) -> Syntax | None:
    """The source of the chat template tells the family. The architecture does not."""
    signs: list[tuple[type[Syntax], tuple[str, ...]]] = [
        (Gemma, ("<|tool_call>call:", '<|"|>')),
        (Harmony, ("<|start|>", "<|channel|>", "<|call|>")),
        (Mistral, ("[TOOL_CALLS]", "[ARGS]")),
        (Xml, ("<tool_call>", "<function=", "<parameter=")),
        (Hermes, ("<tool_call>", '"name"', '"arguments"')),
        (Pythonic, ("<|tool_call_start|>",)),
        (Pythonic, ("List of tools: ", "<|im_start|>")),
        (Llama3, ("<|start_header_id|>", '"parameters": ')),
    ]
    plain = template.replace('\\"', '"')
    return next((syntax() for syntax, marks in signs if all(mark in plain for mark in marks)), None)
