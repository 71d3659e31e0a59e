"""Scans under torch.func's transforms."""
