"""Access to the operating system: files, the terminal, the command line and retries."""
