"""Ways to run a recurrence. None names a cell, and none imports another."""
