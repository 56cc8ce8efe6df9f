"""What a search returns, and its reports and files."""
