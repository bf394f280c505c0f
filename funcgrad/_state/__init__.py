"""Python state and random generators: finding them, putting them back, and seeing that they have changed."""
