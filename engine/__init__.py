"""The built-in engine, for laptops and CI. Private."""
