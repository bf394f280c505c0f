"""Products with curvature matrices, operators, and their files."""
