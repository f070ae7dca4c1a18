"""Calls: values, handles and exceptions, as both ends of a session treat them."""
