"""The mark of funcgrad's own objects, for the search through Python state."""


class Unwatched:
    """A base class for objects that the search skips, since the user's code does not depend on their state."""
