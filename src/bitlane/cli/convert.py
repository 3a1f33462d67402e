"""bitlane convert"""

from typing import Annotated

from typer import Argument, Option

from bitlane.files import convert as files


def convert(
    source: Annotated[str, Argument(metavar="HUB_ID_OR_FOLDER", help="A llama-architecture checkpoint.")],
    out: Annotated[str, Argument(metavar="OUT.gguf")],
    type: Annotated[str, Option("--type", "--outtype", help=", ".join(files.FILE_TYPES))] = "Q8_0",
    force: Annotated[bool, Option("--force", help="Overwrite OUT.gguf.")] = False,
) -> None:
    """Convert safetensors weights to a GGUF file."""
    files.convert(source, out, type, force=force)
