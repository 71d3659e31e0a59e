"""From a cell to a plan: trace, differentiate, plan. Knows no cell and no machine."""
