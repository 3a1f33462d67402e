"""bitlane explain"""

import json

from bitlane.cli.model_options import Context, ModelOptions, with_model_options
from bitlane.cli.options import Json
from bitlane.harness import explain as harness


@with_model_options
def explain(options: ModelOptions, context: Context = None, as_json: Json = False) -> None:
    """Show each node's device and kernel, why faster ones refused it, and the memory used."""
    report = harness.explain(options.open(context))
    print(json.dumps(report, indent=2) if as_json else "\n".join(harness.explanation_lines(report)))
