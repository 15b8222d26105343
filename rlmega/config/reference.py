"""The key tables: `python -m rlmega.config.reference > docs/keys.md`."""

import json
from dataclasses import fields

from rlmega.config.schema import Config, leaves


def reference() -> str:
    config = Config()
    lines = ["# Config keys", "", "`python -m rlmega.config.reference` writes this page.", ""]
    actor = {name: value for name, _, value in leaves(config.actor)}
    for section in fields(config):
        if section.name in ("custom", "loop"):
            continue
        lines += [f"## {section.name}", ""]
        if section.name == "critic":
            lines += [
                "The critic takes the actor's keys but `replay_routing`. These are new, or differ:",
                "",
            ]
        if section.name == "sft":
            lines += ["For [supervised fine-tuning](sft.md) alone, which also changes three defaults.", ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for name, spec, value in leaves(getattr(config, section.name)):
            if section.name == "critic" and name in actor and actor[name] == value:
                continue
            choices = ", ".join(f"`{choice}`" for choice in spec.metadata.get("choices", ()))
            meaning = spec.metadata["doc"] + (f" Values: {choices}." if choices else "")
            meaning += f" At most {spec.metadata['most']:,}." if spec.metadata.get("most", 0) > 1 else ""
            default = spec.metadata.get("shown", value if isinstance(value, str) and value else json.dumps(value))
            lines.append(f"| `{name}` | `{default}` | {meaning} |")
        lines.append("")
    lines += ["## custom", "", "`custom` holds settings of your own, for [a loop](loops.md) or a plug-in loss.", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
