"""Act: apply a fix, check the output and measure the gain."""
