"""This folder goes on the SGLang server's PYTHONPATH, so it holds nothing but what the server is to import."""
