"""Other CPU inference engines, for against_llama_cpp.py. Each runs in a process of its own."""
