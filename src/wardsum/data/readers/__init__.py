"""From a hospital's files and databases to typed columns and pixels."""
