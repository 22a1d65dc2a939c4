"""A file for each op, with its reference and its kernels. policy.py and dispatch.py decide between them."""
