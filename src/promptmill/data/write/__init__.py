"""From finished rows to an output file or the terminal."""
