"""Long measurements. Each module has `run(arguments) -> dict` and may have `add_options(parser)`."""
