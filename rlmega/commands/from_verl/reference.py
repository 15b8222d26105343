"""Prints the tables that end docs/from-verl.md."""

from rlmega.commands.from_verl.keys import SAME_AS, UNNEEDED, UNSUPPORTED
from rlmega.commands.from_verl.rules import RULES


def _code(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split())


def reference() -> str:
    ours = {rule.ours for rule in RULES}
    translated = [
        f"| `{rule.ours}` | {_code(rule.theirs)} | {rule.note} |"
        for rule in RULES
        if not (rule.ours.startswith("critic.") and rule.ours.replace("critic", "actor", 1) in ours)
    ]
    unsupported = [f"| {_code(lack.patterns)} | {lack.reason} |" for lack in UNSUPPORTED]
    for other in dict.fromkeys(SAME_AS.values()):
        names = " ".join(key for key in SAME_AS if SAME_AS[key] == other)
        unsupported.append(f"| {_code(names)} | must agree with `{other}` |")
    unneeded = [f"| {_code(patterns)} | {reason} |" for patterns, reason in UNNEEDED.items()]
    return "\n".join(
        [
            *("### Translated", "", "| rlmega | verl | Note |", "|---|---|---|", *dict.fromkeys(translated), ""),
            *("### Unsupported", "", "| verl | In rlmega |", "|---|---|", *unsupported, ""),
            *("### Unneeded", "", "| verl | Why |", "|---|---|", *unneeded, ""),
        ]
    )


if __name__ == "__main__":
    print(reference(), end="")
