"""The only package that uses private torch APIs. Each is looked up through `probe`."""
