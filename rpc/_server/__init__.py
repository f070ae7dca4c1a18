"""The server's supervisor: it holds the port, grants the board, and starts and ends workers."""
