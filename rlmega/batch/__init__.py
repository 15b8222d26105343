"""The sample record, and how a step's samples are balanced and packed. Pure: no process groups."""
