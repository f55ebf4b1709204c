"""The researcher's side: submitting a study and driving its rounds."""
