"""The File source and sink: regular files, glob patterns, gzip, pipes and standard input."""
