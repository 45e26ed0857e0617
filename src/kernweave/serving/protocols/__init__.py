"""Converts the requests and replies of each API. Nothing here touches a socket or a thread."""
