"""Array-only inner loops, each with its forms for different devices."""
