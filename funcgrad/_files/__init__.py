"""What users store: operator files, and results that they have pickled."""
