"""Programs: `reading` makes one of a function, `running` runs it, and `analyses` study it."""
