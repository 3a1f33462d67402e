"""bitlane perplexity"""

from typing import Annotated

from typer import Option

from bitlane.cli.model_options import ModelOptions
from bitlane.cli.options import with_option_groups
from bitlane.harness.perplexity import running_perplexity
from bitlane.text.prompts import read_text


@with_option_groups
def perplexity(
    options: ModelOptions,
    file: Annotated[str, Option("-f", "--file", help="The text to score; - is stdin.")],
    context: Annotated[int, Option("-c", "--ctx-size", min=3, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int, Option(min=-1, help="The most chunks to score; by default all.")] = -1,
) -> None:
    """Measure a model's perplexity on a text."""
    text = read_text(file)
    for count, value in enumerate(running_perplexity(options.open(context), text, chunks if chunks > 0 else None), 1):
        print(f"[{count}] {value:.4f}", flush=True)
    print(f"Final estimate: PPL = {value:.4f}")
