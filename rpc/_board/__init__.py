"""The server's processes: a supervisor, its nursery, and the one worker that the nursery forks."""
