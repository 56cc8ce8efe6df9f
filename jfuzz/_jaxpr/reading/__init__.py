"""Reads a function as a `Program` of ordinary operations on plain arrays, on one device."""
