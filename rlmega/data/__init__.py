"""Files become prompts."""
