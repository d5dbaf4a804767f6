"""What an observer measures: stacks of haloes, with their errors."""
