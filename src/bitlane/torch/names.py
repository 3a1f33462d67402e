"""Which of a file's tensors belongs to each of a module's names."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from bitlane.errors import BitlaneError


def match_names(stored: Collection[str], targets: Collection[str], names: Mapping[str, str]) -> dict[str, str]:
    """From the module's names to the file's. A tensor under the module's prefix is there even if nothing wants it."""
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for pair in names.items() for name in pair):
        raise BitlaneError(f"names is {names!r:.40}; give a dict from the file's names to the module's")
    pairs, swapped = list(names.items()), [(second, first) for first, second in names.items()]
    pairs = max(pairs, swapped, key=lambda way: sum((name in stored) + (target in targets) for name, target in way))
    renamed = {name for name, _ in pairs}
    prefix = _given_prefix(pairs, stored) or _likeliest_prefix(stored, {*targets, *renamed})
    in_scope = {name.removeprefix(prefix): name for name in stored if name.startswith(prefix)}
    matches = {short: name for short, name in in_scope.items() if short not in renamed and name not in renamed}
    return matches | {target: in_scope.get(name, name) for name, target in pairs if name in in_scope or name in stored}


def _given_prefix(pairs: list[tuple[str, str]], stored: Collection[str]) -> str:
    """The prefix, if every pair adds the same one and does nothing else."""
    prefixes = {name.removesuffix(target) if name.endswith(f".{target}") else "" for name, target in pairs}
    return prefixes.pop() if len(prefixes) == 1 and any(name in stored for name, _ in pairs) else ""


def _likeliest_prefix(stored: Collection[str], wanted: Collection[str]) -> str:
    """That under which the most names are found. No prefix wins a tie."""
    found = Counter(prefix for name in stored for prefix, rest in _splits(name) if rest in wanted)
    most = max(found.values(), default=0)
    if found[""] == most:
        return ""
    first, *others = (prefix for prefix, count in found.items() if count == most)
    if others:
        raise BitlaneError(f"the file has the module's names under both {first!r} and {others[0]!r}; choose with names")
    return first


def _splits(name: str) -> Iterator[tuple[str, str]]:
    yield "", name
    yield from ((name[: dot + 1], name[dot + 1 :]) for dot, character in enumerate(name) if character == ".")
