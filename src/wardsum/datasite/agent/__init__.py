"""The process that talks to the aggregator."""
