"""The executor hook, and every other use of Spark's private API."""
