"""The pieces of the commands in benchmarks/. A folder is named after its command, and the files here are shared."""
