"""What the commands do, from paths and names to files and a printed report."""
