"""Looking after a site: backup, restore and checks."""
