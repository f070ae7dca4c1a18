"""Bytes: the messages, their frames, and the connection that carries them."""
