"""Tracing of a user's network, and its partition into blocks that stages can train."""
