"""From decisions to the program that every device runs."""
