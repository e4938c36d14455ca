"""The commands. Each file parses flags and calls one function; torch is imported only then."""
