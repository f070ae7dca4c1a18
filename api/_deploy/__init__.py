"""Installing packcall on a board, through ssh or adb. `_deployment.deploy` is the way in.

The laptop decides what the board needs and gathers it. `_agent` runs on the board and does the
rest, so that a change, once begun, is finished or undone even if the laptop goes away.
"""
