"""One reader for each corpus, and the finding and fetching of their files."""
