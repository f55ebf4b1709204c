"""Methods that grow trees from summed histograms."""
