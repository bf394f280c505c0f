"""The fence: the only package that touches private torch APIs. Each is looked up through `probe`."""
