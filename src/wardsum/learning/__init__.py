"""Models, local training, server optimisers and metrics."""
