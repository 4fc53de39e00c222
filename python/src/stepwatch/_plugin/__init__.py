"""What the plugins for vLLM and SGLang share. Nothing here knows either engine, or imports PyTorch until it is used."""
