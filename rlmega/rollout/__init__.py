"""From prompts to scored groups: the scheduler, conversations, tools, dumps and replay."""
