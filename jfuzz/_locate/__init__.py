"""Finds the line at fault for a confirmed failure. Each objective chooses among these means."""
