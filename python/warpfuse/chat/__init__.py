"""Conversations: a model's template, the tool calls in its replies, and the terminal's chat."""
