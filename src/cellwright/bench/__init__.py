"""`cellwright bench`: our layers beside the best alternatives, on the same work, in one run."""
