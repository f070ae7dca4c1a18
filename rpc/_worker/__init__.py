"""The processes under a supervisor: the fork server, and the one worker that it forks."""
