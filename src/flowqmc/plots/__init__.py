"""Pictures. Importing any of them loads Matplotlib."""
