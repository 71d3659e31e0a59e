"""The training loop that every task shares, and run folders."""
