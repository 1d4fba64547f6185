"""Serve LLMs with vLLM or SGLang across GPU nodes that offer only SSH and Docker."""
