"""Building blocks that compose with every transform, in any order and to any depth."""
