"""The HTML page of `rlmega report`. It reads only files, and imports no torch."""
