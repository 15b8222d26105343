"""Where samples come from: SGLang, the embedded engine or replay files, behind one protocol."""
