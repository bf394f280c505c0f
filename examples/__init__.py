"""Programs that use funcgrad as a user would."""
