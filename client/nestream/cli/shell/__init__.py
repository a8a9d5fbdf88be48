"""The interactive shell of `nes repl`: prompt, completion, history and statement input."""
