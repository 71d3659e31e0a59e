"""Models that pool over time, so that a whole text or numeric sequence gets one answer."""
