"""A file for each op, with its reference and its kernels. policy.py decides between them, and dispatch.py applies that."""
