"""From observed profiles to posterior moments."""
