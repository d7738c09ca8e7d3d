"""`run-batch`: a file of requests, answered so that it can resume."""
