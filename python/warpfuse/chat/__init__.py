"""From a conversation to its prompt, and from a reply's tokens to reasoning, text and calls."""
