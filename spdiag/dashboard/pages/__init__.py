"""The pages that take input. Each has one `show` function."""
