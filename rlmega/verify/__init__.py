"""`rlmega verify`: checks a job's model, layout and engine on the ranks that would run it."""
