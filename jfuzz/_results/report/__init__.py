"""Results as text, HTML, JSON, plots and tests. `Result` and `Finding` import these on demand."""
