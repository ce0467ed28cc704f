"""One module for each evaluation tool, with the functions `matches_file` and `read_rows`."""
