"""The training loop, and what it needs to run on many processes and to survive."""
