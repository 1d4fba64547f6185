"""A strict stand-in for vLLM and SGLang. It runs inside test images, on the standard library."""
