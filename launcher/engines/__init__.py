"""What vLLM, SGLang and their routers demand. No I/O."""
