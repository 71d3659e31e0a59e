"""The options of each task. Nothing here imports torch, which keeps --help quick."""
