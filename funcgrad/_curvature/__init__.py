"""Products with curvature matrices, the programs that repeat them, and their files."""
