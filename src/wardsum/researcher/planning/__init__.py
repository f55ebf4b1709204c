"""From a study to the manifest that owners approve."""
