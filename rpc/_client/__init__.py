"""The client: it opens a session with a server, by its address or through a tracker."""
