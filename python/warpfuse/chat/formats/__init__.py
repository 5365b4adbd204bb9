"""The formats of replies, one to a file."""
