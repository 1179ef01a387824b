"""From a file, a pipe or a table in memory to rows of cells."""
