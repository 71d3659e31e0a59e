"""The experiments' options. Nothing here imports torch, which keeps --help quick."""
