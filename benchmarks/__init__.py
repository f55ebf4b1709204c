"""Long measurements. Each module has `run(arguments)` and may have `add_options(parser)`."""
