"""A typed autotuner for Python libraries."""
