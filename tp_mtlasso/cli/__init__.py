"""The `tp-mtlasso` command."""
