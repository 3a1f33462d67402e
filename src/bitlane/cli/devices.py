"""bitlane devices"""

from bitlane.backends.registry import survey


def devices() -> None:
    """List the devices, and why any cannot be used here."""
    for name, description in survey():
        print(f"{name:10} {description}")
