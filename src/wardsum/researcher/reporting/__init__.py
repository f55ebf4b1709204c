"""What a researcher is shown of a study."""
