"""Scans under torch.compile and torch.export: finding the trace, and the operator that runs it."""
