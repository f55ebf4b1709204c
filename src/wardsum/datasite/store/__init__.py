"""What a site keeps. Each table of its database has one owning module."""
