"""`write_resumable`: score the rows that an output lacks, and commit them as they come."""
